"""Errors for a convolution's bad arguments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from flax_xla_ops import ops
from tests.helpers import assert_close, normal
from tests.ops.conv.cases import NHWC

pytestmark = pytest.mark.optimised


def test_geometry_may_be_arrays_but_not_traced():
    x, w, padding = normal(1, 2, 5), normal(3, 2, 2), jnp.array([[1, 2]])
    want = lax.conv_general_dilated(x, w, (2,), [(1, 2)])
    assert_close(ops.conv_general_dilated(x, w, np.array([2]), padding), want)
    with pytest.raises(TypeError, match="must be constants"):
        jax.jit(lambda padding: ops.conv_general_dilated(x, w, (2,), padding))(padding)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"rhs": np.ones((3, 4, 6), "float32")},
            r"rhs has shape \(3, 4, 6\). Give both the same rank",
        ),
        (
            {"rhs": np.ones((3, 3, 5, 6), "float32")},
            "has 4 features .* Make dimension 2 of rhs 4 long",
        ),
        ({"rhs": np.ones((3, 3, 4, 6), "int32")}, "rhs has dtype int32. Cast"),
        ({"feature_group_count": 3}, "feature_group_count is 3, .* Pass a divisor of 4"),
        ({"feature_group_count": 4}, "does not divide the 6 output features"),
        ({"feature_group_count": 0}, "feature_group_count is 0. Pass an integer of at least 1"),
        ({"batch_group_count": 3}, "batch_group_count is 3, .* the 2 examples"),
        ({"batch_group_count": 2, "feature_group_count": 2}, "Set one of them to 1"),
        ({"window_strides": (1,)}, r"window_strides is \(1,\). Pass 2 integers"),
        ({"rhs_dilation": (0, 1)}, r"rhs_dilation is \(0, 1\)"),
        ({"rhs_dilation": (3, 1)}, r"kernel covers \(7, 3\) .* only \(5, 5\)"),
        ({"lhs_dilation": (2, 2)}, "padding is 'VALID', .* use conv_transpose"),
        ({"padding": "HALF"}, "padding is 'HALF'. Pass 'SAME'"),
        ({"padding": [(1, 1)]}, r"padding is \(\(1, 1\),\)"),
        ({"dimension_numbers": ("NHC", "HIO", "NHC")}, "dimension_numbers is .* 4 dimensions"),
    ],
    ids=[
        "rank",
        "features",
        "dtype",
        "indivisible_inputs",
        "indivisible_outputs",
        "zero_groups",
        "indivisible_batch",
        "both_group_counts",
        "strides",
        "zero_dilation",
        "large_kernel",
        "named_padding_with_lhs_dilation",
        "unknown_padding",
        "short_padding",
        "dimension_numbers",
    ],
)
def test_bad_arguments(changes, message):
    arguments = {"lhs": normal(2, 5, 5, 4), "rhs": normal(3, 3, 4, 6), "window_strides": (1, 1)}
    arguments |= {"padding": "VALID", "dimension_numbers": NHWC}
    with pytest.raises((ValueError, TypeError), match=message):
        ops.conv_general_dilated(**arguments | changes)

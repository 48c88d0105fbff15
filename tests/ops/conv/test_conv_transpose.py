"""``conv_transpose`` against lax, and against the gradient that it computes."""

from functools import partial

import jax
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from jax import lax

from flax_xla_ops import ops
from tests.helpers import assert_close, normal
from tests.ops.conv.cases import PATHS, run_conv

pytestmark = pytest.mark.optimised


def test_conv_transpose_with_no_output_features():
    y = ops.conv_transpose(
        normal(2, 4, 3), normal(3, 0, 3), (2,), "CIRCULAR", transpose_kernel=True
    )
    assert y.shape == (2, 8, 0)


@pytest.mark.slow(except_for=["0-1"])
@pytest.mark.parametrize("groups", [1, 2, 6])
@pytest.mark.parametrize("extra", [0, 1, 2])
def test_conv_transpose_is_the_input_gradient(groups, extra):
    x, w = normal(2, 9 + extra, 6), normal(4, 6 // groups, 12)
    forward = partial(lax.conv_general_dilated, rhs=w, window_strides=(3,), padding=[(1, 0)])
    options = {"dimension_numbers": ("NHC", "HIO", "NHC"), "feature_group_count": groups}
    y, pull_back = jax.vjp(partial(forward, **options), x)
    options |= {"transpose_kernel": True, "use_consistent_padding": True, "output_padding": extra}
    assert_close(ops.conv_transpose(y, w, (3,), [(1, 0)], **options), pull_back(y)[0])


@pytest.mark.slow
@given(st.data())
def test_conv_transpose_matches_lax(data):
    rank = data.draw(st.integers(1, 3))

    def each(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * rank))

    flipped, consistent = data.draw(st.booleans()), data.draw(st.booleans())
    x, w = normal(2, *each(3, 5), 3), normal(*each(1, 4), *((4, 3) if flipped else (3, 4)))
    pairs = tuple(zip(each(0, 1), each(0, 1), strict=True))
    padding = data.draw(st.sampled_from(["SAME", "VALID", pairs]))
    geometry = (each(1, 4), padding, each(1, 2), None, flipped, None, None, consistent)
    assume(jax.eval_shape(lambda *a: lax.conv_transpose(*a, *geometry), x, w).size)
    want = run_conv(lax.conv_transpose, (x, w), geometry)
    for path in PATHS:
        assert_close(run_conv(ops.conv_transpose, (x, w), geometry, path), want)

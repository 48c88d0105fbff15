"""Each algorithm that the planner chooses: its accuracy, dtypes and compiled code."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from flax_xla_ops import ops
from tests.helpers import assert_close, normal, with_gradients
from tests.ops.conv.cases import ALGORITHMS, NHWC, layer, run_conv

pytestmark = pytest.mark.optimised


@pytest.mark.slow(
    except_for=["depthwise", "narrow groups", "pointwise", "winograd", "transposed", "dense"]
)
@pytest.mark.parametrize(("algorithm", "case"), ALGORITHMS.values(), ids=ALGORITHMS)
def test_each_algorithm_is_within_rounding_of_float64(algorithm, case):
    operands, geometry = case
    assert algorithm in ops.explain_conv(*operands, *geometry).output.algorithm
    with jax.enable_x64(True):
        upcast = [array.astype("float64") for array in operands]
        exact = run_conv(lax.conv_general_dilated, upcast, geometry)
        assert_close(run_conv(ops.conv_general_dilated, upcast, geometry), exact, 1e-12)
        exact = jax.tree.map(lambda array: np.asarray(array, "float32"), exact)
    assert_close(run_conv(ops.conv_general_dilated, operands, geometry), exact)


def test_highest_precision_is_exact_on_small_integers():
    (x, w), geometry = ALGORITHMS["winograd"][1]
    x, w = x.round(), w.round()
    assert "Winograd" not in str(ops.explain_conv(x, w, *geometry, precision="highest"))
    got = ops.conv_general_dilated(x, w, *geometry, precision="highest")
    np.testing.assert_array_equal(got, lax.conv_general_dilated(x, w, *geometry))


@pytest.mark.slow(except_for=["bfloat16-None-depthwise"])
@pytest.mark.parametrize("name", ["depthwise", "narrow groups", "pointwise", "3-D", "dense"])
@pytest.mark.parametrize(
    ("dtype", "preferred"),
    [
        ("bfloat16", None),
        ("float16", "float32"),
        ("float8_e4m3fn", "float32"),
        ("complex64", None),
        ("int8", None),
        ("int8", "int32"),
        ("uint8", "float32"),
        ("bool", None),
    ],
)
def test_dtypes(name, dtype, preferred):
    operands, geometry = ALGORITHMS[name][1]
    operands = [(array * 2).round().astype("int32").astype(jnp.dtype(dtype)) for array in operands]
    if dtype == "complex64":
        operands = [array + 1j * array[::-1] for array in operands]
    # Sums of small integers are exact, so this also shows that low-precision floats sum in float32.
    upcast = [a.astype("complex64" if dtype == "complex64" else "float32") for a in operands]
    want = lax.conv_general_dilated(*upcast, *geometry)
    if dtype == "int8":
        want = want.astype("int32")
    got = ops.conv_general_dilated(*operands, *geometry, preferred_element_type=preferred)
    np.testing.assert_array_equal(got, want.astype(preferred or dtype), strict=True)


@pytest.mark.slow(except_for=["depthwise"])
@pytest.mark.parametrize("name", ["depthwise", "narrow groups", "pointwise", "small map", "dense"])
def test_integer_kernel_gradients_accumulate_in_the_preferred_type(name):
    """Swapping examples and channels makes the planner see a kernel gradient."""
    (x, w), (strides, padding, _, _, _, groups) = ALGORITHMS[name][1]
    g = lax.conv_general_dilated(x, w, strides, padding, None, None, NHWC, groups)
    x, g = ((array * 30).astype("int8") for array in (x, g))
    swapped = ((1, 1), padding, None, strides, ("CHWN", "IHWO", "HWNC"), 1, groups, None)
    want = lax.conv_general_dilated(x.astype("int32"), g.astype("int32"), *swapped)
    np.testing.assert_array_equal(ops.conv_general_dilated(x, g, *swapped, "int32"), want)


@pytest.mark.parametrize("name", ["depthwise", "narrow groups", "winograd", "transposed"])
def test_an_infinite_input_shows_and_stays_in_its_example(name):
    (x, w), geometry = ALGORITHMS[name][1]
    x = x.copy()
    x[0, 3, 3, 1] = np.inf
    got, want = (np.isfinite(m.conv_general_dilated(x, w, *geometry)) for m in (ops, lax))
    assert not got[~want].any()
    assert got[1:].all()


@pytest.mark.slow(except_for=["3-1"])
@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("window", [3, 1])  # only the latter's groups could be merged
def test_nan_stays_in_its_member_of_an_ensemble(window, groups):
    xs, ws = normal(4, 2, 6, 6, 8), normal(4, window, window, 8 // groups, 8)
    xs[1] = np.nan
    geometry = ((1, 1), "SAME", None, None, NHWC, groups)
    ensemble = jax.vmap(lambda x, w: ops.conv_general_dilated(x, w, *geometry))
    y, (dx, dw) = with_gradients(lambda *a: ensemble(*a) ** 2)(xs, ws)
    for result in y, dx, dw:
        assert [bool(np.isfinite(member).all()) for member in result] == [True, False, True, True]


def compiled_convolutions(function, *args):
    text = jax.jit(function).lower(*args).compile().as_text()
    return [line for line in text.splitlines() if " convolution(" in line]


@pytest.mark.slow(except_for=["(0, None)"])
@pytest.mark.parametrize("in_axes", [(0, None), (None, 0), (0, 0)], ids=str)
def test_depthwise_stays_tuned_under_vmap(in_axes):
    operands, geometry = ALGORITHMS["depthwise"][1]
    operands = [
        x if axis is None else np.stack([x, x]) for x, axis in zip(operands, in_axes, strict=True)
    ]
    mapped = jax.vmap(with_gradients(lambda *a: ops.conv_general_dilated(*a, *geometry)), in_axes)
    assert not compiled_convolutions(mapped, *operands)


def test_channels_first_reaches_the_fast_layout_inside_a_loop():
    def looped(x, w):
        return lax.fori_loop(0, 3, lambda _, x: ops.conv_general_dilated(x, w, (1,), "SAME"), x)

    lines = compiled_convolutions(with_gradients(looped), normal(1, 32, 256), normal(32, 32, 3))
    assert lines
    assert all(re.search(r"dim_labels=b01?f_01?io->b01?f", line) for line in lines)


def test_memory_does_not_grow_with_the_stride():
    operands, geometry = layer((4, 8, 8, 4), (3, 3), 4, stride=4000, groups=4)
    step = jax.jit(with_gradients(lambda *a: ops.conv_general_dilated(*a, *geometry)))
    assert step.lower(*operands).compile().memory_analysis().temp_size_in_bytes < 50_000
    assert_close(step(*operands), run_conv(lax.conv_general_dilated, operands, geometry))

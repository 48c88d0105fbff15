"""Each algorithm that the planners choose, on both paths: its accuracy and dtypes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from flax_xla_ops import ops
from flax_xla_ops._lowering.codegen.target import override_target
from flax_xla_ops._lowering.decisions import record_decisions
from tests.helpers import assert_close, compiled, normal, with_gradients
from tests.ops.conv.cases import ALGORITHMS, NHWC, PATHS, compile_on, layer, run_conv

pytestmark = [pytest.mark.optimised, pytest.mark.parametrize("path", PATHS)]


def on_both_paths(*cases):
    return [f"{case}-{path}" for case in cases for path in PATHS]


def convolve(path, operands, geometry, **options):
    run = compile_on(path, lambda x, w: ops.conv_general_dilated(x, w, *geometry, **options))
    return np.asarray(run(*operands))


@pytest.mark.parametrize("name", ALGORITHMS)
def test_each_case_reaches_its_algorithm(path, name):
    operands, geometry = ALGORITHMS[name].layer
    conv = jax.jit(lambda x, w: ops.conv_general_dilated(x, w, *geometry))
    lower = jax.export.export(conv) if path == "portable" else conv.lower
    with override_target(vector_bytes=64, registers=32), record_decisions() as decisions:
        lower(*operands)
    assert [(d.path, d.algorithm) for d in decisions] == [(path, getattr(ALGORITHMS[name], path))]


@pytest.mark.slow(
    except_for=[
        *on_both_paths("depthwise", "narrow groups", "pointwise", "dense"),
        "winograd-kernel",
        "transposed-kernel",
    ]
)
@pytest.mark.parametrize("name", ALGORITHMS)
def test_each_algorithm_is_within_rounding_of_float64(path, name):
    operands, geometry = ALGORITHMS[name].layer
    with jax.enable_x64(True):
        upcast = [array.astype("float64") for array in operands]
        exact = run_conv(lax.conv_general_dilated, upcast, geometry)
        assert_close(run_conv(ops.conv_general_dilated, upcast, geometry, path), exact, 1e-12)
        exact = jax.tree.map(lambda array: np.asarray(array, "float32"), exact)
    assert_close(run_conv(ops.conv_general_dilated, operands, geometry, path), exact)


@pytest.mark.parametrize("precision", [None, "highest"])
def test_small_integers_are_exact(path, precision):
    (x, w), geometry = ALGORITHMS["winograd"].layer
    x, w = x.round(), w.round()
    got = convolve(path, (x, w), geometry, precision=precision)
    np.testing.assert_array_equal(got, lax.conv_general_dilated(x, w, *geometry))


def test_a_masked_kernel_hides_later_pixels(path):
    (x, w), geometry = ALGORITHMS["winograd"].layer
    w = w * (np.arange(9) < 4).reshape(3, 3, 1, 1).astype(w.dtype)
    changed = x.copy()
    changed[:, 20, 20] += 1
    before, after = (convolve(path, (a, w), geometry).reshape(4, -1, 64) for a in (x, changed))
    earlier = 20 * x.shape[2] + 21
    np.testing.assert_array_equal(before[:, :earlier], after[:, :earlier])


@pytest.mark.slow(except_for=on_both_paths("bfloat16-None-depthwise"))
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
def test_dtypes(path, name, dtype, preferred):
    operands, geometry = ALGORITHMS[name].layer
    operands = [(array * 2).round().astype("int32").astype(jnp.dtype(dtype)) for array in operands]
    if dtype == "complex64":
        operands = [array + 1j * array[::-1] for array in operands]
    # Sums of small integers are exact, so this also shows that low-precision floats sum in float32.
    upcast = [a.astype("complex64" if dtype == "complex64" else "float32") for a in operands]
    want = lax.conv_general_dilated(*upcast, *geometry)
    if dtype == "int8":
        want = want.astype("int32")
    got = convolve(path, operands, geometry, preferred_element_type=preferred)
    np.testing.assert_array_equal(got, want.astype(preferred or dtype), strict=True)


@pytest.mark.slow(except_for=["depthwise-kernel"])
@pytest.mark.parametrize("name", ["depthwise", "narrow groups", "pointwise", "small map", "dense"])
def test_integer_kernel_gradients_accumulate_in_the_preferred_type(path, name):
    """Swapping examples and channels makes the planner see a kernel gradient."""
    (x, w), (strides, padding, _, _, _, groups) = ALGORITHMS[name].layer
    g = lax.conv_general_dilated(x, w, strides, padding, None, None, NHWC, groups)
    x, g = ((array * 30).astype("int8") for array in (x, g))
    swapped = ((1, 1), padding, None, strides, ("CHWN", "IHWO", "HWNC"), 1, groups, None)
    want = lax.conv_general_dilated(x.astype("int32"), g.astype("int32"), *swapped)
    np.testing.assert_array_equal(convolve(path, (x, g), (*swapped, "int32")), want)


@pytest.mark.slow(except_for=on_both_paths("pointwise groups-nan", "winograd-inf"))
@pytest.mark.parametrize("value", [np.inf, np.nan])
@pytest.mark.parametrize(
    "name", ["depthwise", "narrow groups", "pointwise groups", "winograd", "transposed"]
)
def test_a_value_that_is_not_finite_reaches_only_the_outputs_that_read_it(path, name, value):
    (x, w), geometry = ALGORITHMS[name].layer
    x = x.copy()
    x[0, 3, 3, 1] = value
    assert_close(convolve(path, (x, w), geometry), lax.conv_general_dilated(x, w, *geometry))


@pytest.mark.slow(except_for=on_both_paths("3-1"))
@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("window", [3, 1])
def test_nan_stays_in_its_member_of_an_ensemble(path, window, groups):
    xs, ws = normal(4, 2, 6, 6, 8), normal(4, window, window, 8 // groups, 8)
    xs[1] = np.nan
    geometry = ((1, 1), "SAME", None, None, NHWC, groups)
    ensemble = jax.vmap(lambda x, w: ops.conv_general_dilated(x, w, *geometry))
    y, (dx, dw) = compile_on(path, with_gradients(lambda *a: ensemble(*a) ** 2))(xs, ws)
    for result in y, dx, dw:
        assert [bool(np.isfinite(member).all()) for member in result] == [True, False, True, True]


def test_memory_does_not_grow_with_the_stride(path):
    operands, geometry = layer((4, 8, 8, 4), (3, 3), 4, stride=4000, groups=4)
    step = compile_on(path, with_gradients(lambda *a: ops.conv_general_dilated(*a, *geometry)))
    assert compiled(step, *operands).memory_analysis().temp_size_in_bytes < 50_000
    assert_close(step(*operands), run_conv(lax.conv_general_dilated, operands, geometry))

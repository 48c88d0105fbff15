import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from flax_xla_ops import ops
from flax_xla_ops._core.windows import channels_last
from tests.helpers import assert_close, mesh_of, normal, with_gradients

pytestmark = pytest.mark.optimised

NHWC = ("NHWC", "HWIO", "NHWC")


def layer(shape, window, outputs, stride=1, groups=1, lhs_dilation=1):
    """Operands, and the remaining arguments, of a channels-last convolution."""
    rank = len(window)
    padding = [(k // 2, k // 2) for k in window]
    geometry = (
        (stride,) * rank,
        padding,
        (lhs_dilation,) * rank,
        None,
        channels_last(rank),
        groups,
    )
    return (normal(*shape), normal(*window, shape[-1] // groups, outputs)), geometry


def run(module, operands, geometry, **options):
    conv = partial(module.conv_general_dilated, **options)
    return jax.jit(with_gradients(lambda x, w: conv(x, w, *geometry)))(*operands)


# Each is large enough to reach the algorithm named beside it.
ALGORITHMS = {
    "depthwise": ("shifted products", layer((2, 9, 9, 8), (3, 3), 8, groups=8)),
    "large kernel": ("shifted products", layer((2, 12, 12, 4), (13, 13), 4, groups=4)),
    "wide image": ("shifted products", layer((2, 3, 150, 4), (3, 3), 4, 2, groups=4)),
    "long kernel": ("shifted products", layer((2, 200, 4), (67,), 8, groups=4)),
    "narrow groups": ("broadcast products", layer((2, 6, 6, 32), (3, 3), 32, groups=8)),
    "ragged blocks": ("broadcast products", layer((2, 7, 43, 22), (3, 5), 24, groups=2)),
    "strided groups": ("broadcast products", layer((3, 13, 9, 64), (3, 3), 48, 2, groups=2)),
    "many sums": ("broadcast products", layer((30, 3, 3, 768), (3, 3), 768, groups=32)),
    "thin": ("broadcast products", layer((4, 65, 64, 3), (3, 3), 7)),
    "pointwise groups": ("on merged groups", layer((2, 6, 6, 32), (1, 1), 32, groups=8)),
    "wide groups": ("Winograd", layer((8, 16, 16, 96), (3, 3), 96, groups=2)),
    "pointwise": ("matrix product", layer((2, 5, 5, 6), (1, 1), 4, 2)),
    "patches": ("matrix product", layer((2, 9, 9, 16), (2, 2), 4, 2)),
    "narrowing": ("matrix product", layer((2, 5, 5, 12), (1, 1), 4)),
    "transposed patches": ("matrix product", layer((2, 3, 3, 4), (5, 5), 3, lhs_dilation=5)),
    "small map": ("matrix product", layer((2, 2, 2, 32), (3, 3), 32)),
    "winograd": ("Winograd, in chunks", layer((4, 46, 47, 64), (3, 3), 64)),
    "small tiles": ("Winograd", layer((16, 6, 6, 128), (3, 3), 128)),
    "strided": ("Winograd, on blocks", layer((4, 31, 32, 96), (4, 4), 128, 2)),
    "strided 7x7": ("Winograd, on blocks", layer((2, 35, 36, 32), (7, 7), 128, 2)),
    "transposed 4x4": ("Winograd, on blocks", layer((4, 15, 14, 192), (4, 4), 192, lhs_dilation=2)),
    "3-D": ("plane by plane", layer((2, 5, 6, 7, 3), (3, 3, 3), 4, 2)),
    "transposed": ("phase by phase", layer((2, 64, 64, 4), (5, 5), 24, lhs_dilation=2)),
    "transposed 3-D": ("matrix product", layer((2, 3, 4, 3, 4), (3, 3, 3), 3, lhs_dilation=2)),
    "dense": ("XLA's convolution", layer((2, 9, 9, 3), (5, 5), 4)),
}


@pytest.mark.parametrize(("algorithm", "case"), ALGORITHMS.values(), ids=ALGORITHMS)
def test_each_algorithm_is_within_rounding_of_float64(algorithm, case):
    operands, geometry = case
    assert algorithm in ops.explain_conv(*operands, *geometry).output.algorithm
    with jax.enable_x64(True):
        wide = [array.astype("float64") for array in operands]
        exact = run(lax, wide, geometry)
        assert_close(run(ops, wide, geometry), exact, 1e-12)
        exact = jax.tree.map(lambda array: np.asarray(array, "float32"), exact)
    assert_close(run(ops, operands, geometry), exact)


def test_highest_precision_is_exact_on_small_integers():
    (x, w), geometry = ALGORITHMS["winograd"][1]
    x, w = x.round(), w.round()
    assert "Winograd" not in str(ops.explain_conv(x, w, *geometry, precision="highest"))
    got = ops.conv_general_dilated(x, w, *geometry, precision="highest")
    np.testing.assert_array_equal(got, lax.conv_general_dilated(x, w, *geometry))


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
    # Sums of small integers are exact, so this also shows that narrow floats are summed wide.
    wide = [a.astype("complex64" if dtype == "complex64" else "float32") for a in operands]
    want = lax.conv_general_dilated(*wide, *geometry)
    if dtype == "int8":
        want = want.astype("int32")
    got = ops.conv_general_dilated(*operands, *geometry, preferred_element_type=preferred)
    np.testing.assert_array_equal(got, want.astype(preferred or dtype), strict=True)


@pytest.mark.parametrize("name", ["depthwise", "narrow groups", "pointwise", "small map", "dense"])
def test_integer_products_are_widened_in_either_role(name):
    """Swapping examples and channels makes the planner see a kernel gradient."""
    (x, w), (strides, padding, _, _, _, groups) = ALGORITHMS[name][1]
    g = lax.conv_general_dilated(x, w, strides, padding, None, None, NHWC, groups)
    x, g = ((array * 30).astype("int8") for array in (x, g))
    swapped = ((1, 1), padding, None, strides, ("CHWN", "IHWO", "HWNC"), 1, groups, None)
    want = lax.conv_general_dilated(x.astype("int32"), g.astype("int32"), *swapped)
    np.testing.assert_array_equal(ops.conv_general_dilated(x, g, *swapped, "int32"), want)


@pytest.mark.parametrize("groups", [1, 8])
@pytest.mark.parametrize("preferred", [None, "float32"])
def test_kernel_gradient_of_a_narrow_type_is_summed_wide(groups, preferred):
    def total(w):
        x = jnp.ones((4, 16, 16, 8), "bfloat16")
        options = {"feature_group_count": groups, "preferred_element_type": preferred}
        return ops.conv_general_dilated(x, w, (1, 1), "SAME", None, None, NHWC, **options).sum()

    gradient = jax.grad(total)(jnp.ones((3, 3, 8 // groups, 8), "bfloat16"))
    assert gradient.dtype == "bfloat16"
    np.testing.assert_array_equal(gradient[1, 1].astype("float32"), 1024)


@pytest.mark.parametrize("name", ["depthwise", "narrow groups", "winograd", "transposed"])
def test_an_infinite_input_shows_and_stays_in_its_example(name):
    (x, w), geometry = ALGORITHMS[name][1]
    x = x.copy()
    x[0, 3, 3, 1] = np.inf
    got, want = (np.isfinite(m.conv_general_dilated(x, w, *geometry)) for m in (ops, lax))
    assert not got[~want].any()
    assert got[1:].all()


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


@pytest.mark.parametrize("in_axes", [(0, None), (None, 0), (0, 0)])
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


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", ["depthwise", "winograd", "transposed"])
def test_other_platforms_get_the_convolutions_of_lax(platform, name):
    operands, geometry = ALGORITHMS[name][1]

    def convolutions(module):
        step = jax.jit(with_gradients(lambda *a: module.conv_general_dilated(*a, *geometry)))
        text = jax.export.export(step, platforms=[platform])(*operands).mlir_module()
        assert "stablehlo.while" not in text
        return sorted(re.findall(r"stablehlo\.convolution\(.*?\) (.*) loc", text))

    assert len(convolutions(lax)) == 3
    assert convolutions(ops) == convolutions(lax)


def test_export_with_symbolic_image_size():
    (x, w), geometry = ALGORITHMS["depthwise"][1]
    conv = jax.jit(lambda x, w: ops.conv_general_dilated(x, w, *geometry))
    specs = jax.export.symbolic_args_specs((x, w), ("b, h, h, _", None))
    assert_close(jax.export.export(conv)(*specs).call(x, w), conv(x, w))


def test_memory_does_not_grow_with_the_stride():
    operands, geometry = layer((4, 8, 8, 4), (3, 3), 4, stride=4000, groups=4)
    step = jax.jit(with_gradients(lambda *a: ops.conv_general_dilated(*a, *geometry)))
    assert step.lower(*operands).compile().memory_analysis().temp_size_in_bytes < 50_000
    assert_close(step(*operands), run(lax, operands, geometry))


def test_geometry_may_be_arrays_but_not_traced():
    x, w, padding = normal(1, 2, 5), normal(3, 2, 2), jnp.array([[1, 2]])
    want = lax.conv_general_dilated(x, w, (2,), [(1, 2)])
    assert_close(ops.conv_general_dilated(x, w, np.array([2]), padding), want)
    with pytest.raises(TypeError, match="must be constants"):
        jax.jit(lambda padding: ops.conv_general_dilated(x, w, (2,), padding))(padding)


def test_conv_transpose_with_no_output_features():
    y = ops.conv_transpose(
        normal(2, 4, 3), normal(3, 0, 3), (2,), "CIRCULAR", transpose_kernel=True
    )
    assert y.shape == (2, 8, 0)


def test_empty_batch():
    case = layer((0, 5, 5, 4), (3, 3), 4, groups=4)
    assert_close(run(ops, *case), run(lax, *case))


@pytest.mark.parametrize("groups", [1, 8])
@pytest.mark.parametrize("out", [jax.P("d"), jax.P(None, None, None, "d"), jax.P()], ids=str)
def test_out_sharding(groups, out):
    (x, w), geometry = layer((4, 8, 8, 8), (3, 3), 8, groups=groups)
    want = run(lax, (x, w), geometry)
    with mesh_of("explicit"):
        operands = jax.device_put((x, w), (jax.P(None, None, None, "d"), jax.P()))
        got = run(ops, operands, geometry, out_sharding=out)
        assert got[0].sharding.is_equivalent_to(jax.NamedSharding(jax.sharding.get_mesh(), out), 4)
        assert_close(got, want)


def test_explain_follows_the_mesh():
    operands, geometry = ALGORITHMS["winograd"][1]
    shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in operands]
    assert str(ops.explain_conv(*shapes, *geometry)).count("Winograd") == 3
    with mesh_of("auto"):
        assert "Winograd" not in str(ops.explain_conv(*shapes, *geometry))
    with mesh_of("explicit"):
        placed = jax.device_put(operands, (jax.P("d"), jax.P()))
        assert str(ops.explain_conv(*placed, *geometry)).count("Winograd") == 3


@pytest.mark.parametrize("groups", [1, 2, 6])
@pytest.mark.parametrize("extra", [0, 1, 2])
def test_conv_transpose_is_the_input_gradient(groups, extra):
    x, w = normal(2, 9 + extra, 6), normal(4, 6 // groups, 12)
    forward = partial(lax.conv_general_dilated, rhs=w, window_strides=(3,), padding=[(1, 0)])
    options = {"dimension_numbers": ("NHC", "HIO", "NHC"), "feature_group_count": groups}
    y, pull_back = jax.vjp(partial(forward, **options), x)
    options |= {"transpose_kernel": True, "use_consistent_padding": True, "output_padding": extra}
    assert_close(ops.conv_transpose(y, w, (3,), [(1, 0)], **options), pull_back(y)[0])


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
)
def test_bad_arguments(changes, message):
    arguments = {"lhs": normal(2, 5, 5, 4), "rhs": normal(3, 3, 4, 6), "window_strides": (1, 1)}
    arguments |= {"padding": "VALID", "dimension_numbers": NHWC}
    with pytest.raises((ValueError, TypeError), match=message):
        ops.conv_general_dilated(**arguments | changes)

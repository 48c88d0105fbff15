"""``conv_general_dilated`` against lax and NumPy, on one device and on meshes."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax import lax

from flax_xla_ops import ops
from tests.helpers import AXIS_TYPES, assert_close, mesh_of, normal, with_gradients
from tests.ops.conv.cases import ALGORITHMS, NHWC, PATHS, compile_on, layer, run_conv
from tests.ops.conv.reference import conv_and_gradients

pytestmark = pytest.mark.optimised


# (groups, inputs, outputs) that lead to each of the planners' rules.
CHANNELS = [
    (1, 3, 5),
    (8, 1, 1),
    (4, 1, 2),
    (4, 2, 2),
    (8, 4, 3),
    (2, 9, 10),
    (2, 26, 34),
    (1, 16, 128),
    (1, 48, 48),
]


@st.composite
def convolutions(draw, ranks=(1, 2, 2, 3), sizes=(1, 2, 4, 5, 8, 9), batches=(1, 2), shuffle=True):
    rank = draw(st.sampled_from(ranks))

    def each(*values):
        return [draw(st.sampled_from(values)) for _ in range(rank)]

    groups, inputs, outputs = draw(st.sampled_from(CHANNELS))
    size, window = each(*sizes), each(3, 1, 2, 4, 5)
    strides, lhs_dilation, dilation = (each(1, 1, 1, 2, 3) for _ in range(3))
    padding = list(zip(each(1, 0, 2, 5, -2), each(1, 0, 3, -1), strict=True))
    for n, k, e, d, (low, high) in zip(size, window, lhs_dilation, dilation, padding, strict=True):
        assume((n - 1) * e + low + high >= (k - 1) * d)
    dims = st.permutations(range(rank + 2)) if shuffle else st.just(range(rank + 2))
    numbers = lax.ConvDimensionNumbers(*(tuple(draw(dims)) for _ in range(3)))
    has_batch_groups = shuffle and draw(st.integers(0, 4)) == 4
    batch = draw(st.sampled_from(batches))
    x = normal(*((groups * batch, inputs) if has_batch_groups else (batch, groups * inputs)), *size)
    w = normal(groups * outputs, inputs, *window)
    operands = x.transpose(np.argsort(numbers[0])), w.transpose(np.argsort(numbers[1]))
    counts = (1, groups) if has_batch_groups else (groups, 1)
    return operands, (strides, padding, lhs_dilation, dilation, numbers, *counts)


def reference_conv(operands, geometry):
    shape = jax.eval_shape(lambda *a: lax.conv_general_dilated(*a, *geometry), *operands).shape
    exact = conv_and_gradients(*operands, normal(*shape, seed=1), *geometry)
    return jax.tree.map(lambda array: array.astype("float32"), exact)


@pytest.mark.slow
@settings(max_examples=3 * settings().max_examples)
@given(convolutions(ranks=(2, 1, 2, 3, 0)))
def test_values_and_gradients_match_lax(case):
    want = run_conv(lax.conv_general_dilated, *case)
    for path in PATHS:
        assert_close(run_conv(ops.conv_general_dilated, *case, path), want)


@pytest.mark.parametrize("path", PATHS)
@given(convolutions(ranks=(1, 2)))
def test_values_and_gradients_match_the_definition(path, case):
    assert_close(run_conv(ops.conv_general_dilated, *case, path), reference_conv(*case))


@pytest.mark.slow
@given(
    convolutions(sizes=(8, 4, 12), batches=(4,), shuffle=False),
    st.sampled_from([{"d": 4}, {"d": 2, "e": 2}, {"d": 2, "e": 4}]),
    st.data(),
)
def test_any_sharding_gives_the_one_device_result(case, sizes, data):
    (x, w), geometry = case
    want = run_conv(ops.conv_general_dilated, (x, w), geometry)

    def shard_randomly(array, dims):
        spec = [None] * array.ndim
        for axis, size in sizes.items():
            free = [d for d in dims if spec[d] is None and array.shape[d] % size == 0]
            if (dim := data.draw(st.sampled_from([*free, None]))) is not None:
                spec[dim] = axis
        return jax.device_put(array, jax.P(*spec))

    with mesh_of(**sizes):
        operands = shard_randomly(x, [2, *range(x.ndim)]), shard_randomly(w, (0, 1))
        assert_close(run_conv(ops.conv_general_dilated, operands, geometry), want)


@pytest.mark.slow(except_for=["None-1-kernel", "None-1-portable"])
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("groups", [1, 8])
@pytest.mark.parametrize("preferred", [None, "float32"])
def test_low_precision_kernel_gradient_is_summed_in_float32(path, groups, preferred):
    def total(w):
        x = jnp.ones((4, 16, 16, 8), "bfloat16")
        options = {"feature_group_count": groups, "preferred_element_type": preferred}
        return ops.conv_general_dilated(x, w, (1, 1), "SAME", None, None, NHWC, **options).sum()

    gradient = compile_on(path, jax.grad(total))(jnp.ones((3, 3, 8 // groups, 8), "bfloat16"))
    assert gradient.dtype == "bfloat16"
    np.testing.assert_array_equal(gradient[1, 1].astype("float32"), 1024)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", ["depthwise", "winograd", "transposed"])
def test_other_platforms_get_the_convolutions_of_lax(platform, name):
    operands, geometry = ALGORITHMS[name].layer

    def convolutions(module):
        step = jax.jit(with_gradients(lambda *a: module.conv_general_dilated(*a, *geometry)))
        text = jax.export.export(step, platforms=[platform])(*operands).mlir_module()
        assert "stablehlo.while" not in text
        return sorted(re.findall(r"stablehlo\.convolution\(.*?\) (.*) loc", text))

    assert len(convolutions(lax)) == 3
    assert convolutions(ops) == convolutions(lax)


@pytest.mark.parametrize("kind", AXIS_TYPES)
def test_export_for_several_platforms_inside_shard_map(kind):
    operands, geometry = layer((4, 8, 8, 8), (3, 3), 8, groups=8)
    specs = jax.P("d"), jax.P()

    @jax.shard_map(in_specs=specs, out_specs=jax.P("d"))
    def conv(x, w):
        return ops.conv_general_dilated(x, w, *geometry)

    want = run_conv(lax.conv_general_dilated, operands, geometry)
    with mesh_of(kind):
        placed = jax.device_put(operands, specs)
        export = jax.export.export(jax.jit(with_gradients(conv)), platforms=["cpu", "cuda"])
        assert_close(jax.jit(export(*placed).call)(*placed), want)


def test_export_with_symbolic_image_size():
    (x, w), geometry = ALGORITHMS["depthwise"].layer
    conv = jax.jit(lambda x, w: ops.conv_general_dilated(x, w, *geometry))
    specs = jax.export.symbolic_args_specs((x, w), ("b, h, h, _", None))
    assert_close(jax.export.export(conv)(*specs).call(x, w), conv(x, w))


@pytest.mark.slow(except_for=["narrow groups"])
@pytest.mark.parametrize(
    "name", ["depthwise", "narrow groups", "long groups", "pointwise", "dense"]
)
def test_export_with_symbolic_batch(name):
    operands, geometry = ALGORITHMS[name].layer

    def make_step(module):
        def loss(x, w):
            return (module.conv_general_dilated(x, w, *geometry) ** 2).sum()

        return jax.jit(jax.grad(loss, (0, 1)))

    specs = jax.export.symbolic_args_specs(operands, ("b, ...", None))
    exported = jax.export.export(make_step(ops))(*specs)
    assert_close(exported.call(*operands), make_step(lax)(*operands))


def test_empty_batch():
    case = layer((0, 5, 5, 4), (3, 3), 4, groups=4)
    assert_close(
        run_conv(ops.conv_general_dilated, *case), run_conv(lax.conv_general_dilated, *case)
    )


@pytest.mark.slow(except_for=["P('d',)-1"])
@pytest.mark.parametrize("groups", [1, 8])
@pytest.mark.parametrize("out", [jax.P("d"), jax.P(None, None, None, "d"), jax.P()], ids=str)
def test_out_sharding(groups, out):
    (x, w), geometry = layer((4, 8, 8, 8), (3, 3), 8, groups=groups)
    want = run_conv(lax.conv_general_dilated, (x, w), geometry)
    with mesh_of("explicit"):
        operands = jax.device_put((x, w), (jax.P(None, None, None, "d"), jax.P()))
        got = run_conv(ops.conv_general_dilated, operands, geometry, out_sharding=out)
        assert got[0].sharding.is_equivalent_to(jax.NamedSharding(jax.sharding.get_mesh(), out), 4)
        assert_close(got, want)

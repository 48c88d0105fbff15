"""The convolution kernels against lax, with every access checked, at each vector width."""

from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax import lax

from flax_xla_ops import ops
from flax_xla_ops._core.windows import channels_last
from flax_xla_ops._lowering.codegen.target import override_target
from tests.helpers import assert_close, compiled, normal, temporary_bytes
from tests.lowering.kernels.targets import WIDTHS, generate_for, widths
from tests.ops.conv.cases import NHWC, layer, run_conv
from tests.ops.conv.test_conv_general_dilated import convolutions, reference_conv


@st.composite
def large_convolutions(draw):
    """Draws sizes that need several tiles, panels and tasks, with ragged ends."""
    rank = draw(st.sampled_from([2, 2, 1, 3]))
    lengths = {1: (1, 997, 2053), 2: (1, 7, 19, 37), 3: (1, 5, 11)}[rank]
    sizes = [draw(st.sampled_from(lengths)) for _ in range(rank)]
    groups = draw(st.sampled_from([1, 1, 1, 3, 29]))
    channels = st.sampled_from((67, 1, 3, 17, 128) if groups == 1 else (1, 1, 2, 3, 11))
    window = draw(st.sampled_from([3, 1, 2, 4, 5]))
    stride, dilation, spacing = draw(
        st.sampled_from([(1, 1, 1), (1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 2), (3, 2, 1)])
    )
    low = draw(st.sampled_from([window // 2, 0, window - 1]))
    assume(all((n - 1) * dilation + 2 * low >= (window - 1) * spacing for n in sizes))
    inputs, outputs, batch = draw(channels), draw(channels), draw(st.sampled_from([3, 1, 7]))
    x, w = (
        normal(batch, *sizes, groups * inputs),
        normal(*[window] * rank, inputs, groups * outputs),
    )
    steps = ([step] * rank for step in (dilation, spacing))
    return (x, w), ([stride] * rank, [(low, low)] * rank, *steps, channels_last(rank), groups)


@settings(max_examples=settings().max_examples // 3)
@given(convolutions(ranks=(2, 1, 3, 0)), widths)
def test_small_geometries_in_any_layout(case, width):
    with generate_for(width):
        assert_close(run_conv(ops.conv_general_dilated, *case), reference_conv(*case))


@pytest.mark.slow
@settings(max_examples=2 * settings().max_examples)
@given(large_convolutions(), widths, st.sampled_from([2, 1, 64]))
def test_large_geometries(case, width, cores):
    with generate_for(width, cores=cores):
        got = run_conv(ops.conv_general_dilated, *case)
    assert_close(got, run_conv(lax.conv_general_dilated, *case), 2e-5)


def transposed(shape, window, outputs, stride, groups=1):
    operands, (strides, _, *rest) = layer(shape, window, outputs, 1, groups, stride)
    return operands, (strides, [(k - 1, k - 2) for k in window], *rest)


SUBPIXELS = {
    "synthesis": (transposed((1, 9, 34), (32,), 1, 8), "matrix product"),
    "groups": (transposed((2, 5, 6, 80), (4, 6), 2, 2, groups=1), "matrix product"),
    "one pixel": (transposed((5, 1, 1, 1, 6), (7, 6, 2), 1, 1), "matrix product"),
    "upsampling": (transposed((4, 29, 29, 96), (4, 4), 96, 2), "Winograd"),
    "downsampling": (layer((4, 59, 58, 96), (4, 4), 128, 2), "Winograd"),
}


@pytest.mark.slow(except_for=["synthesis", "one pixel"])
@pytest.mark.parametrize("name", SUBPIXELS)
def test_strides_and_dilations_that_become_channels(name):
    (operands, geometry), algorithm = SUBPIXELS[name]
    with generate_for("avx2"):
        chosen = ops.explain_conv(*operands, *geometry).output.algorithm
        got = run_conv(ops.conv_general_dilated, operands, geometry)
    assert chosen.startswith(algorithm)
    assert chosen.endswith("on subpixels")
    assert_close(got, run_conv(lax.conv_general_dilated, operands, geometry))


WINOGRAD = layer((2, 32, 31, 64), (3, 3), 64)


def convolve(x, w):
    assert ops.explain_conv(x, w, *WINOGRAD[1]).output.algorithm.startswith("Winograd")
    return ops.conv_general_dilated(x, w, *WINOGRAD[1])


@pytest.mark.slow(except_for=["avx2"])
@pytest.mark.parametrize("width", WIDTHS)
def test_winograd_matches_lax(width):
    with generate_for(width):
        got = run_conv(lambda x, w, *_: convolve(x, w), *WINOGRAD)
    assert_close(got, run_conv(lax.conv_general_dilated, *WINOGRAD))


def test_winograd_gives_no_gradient_through_a_masked_kernel():
    x, w = WINOGRAD[0]
    w = w * (np.arange(9) < 4).reshape(3, 3, 1, 1).astype(w.dtype)
    gradient = jax.grad(lambda x: convolve(x, w)[0, 14, 14].sum())(x)
    reached = np.argwhere(np.asarray(gradient).any(-1)).tolist()
    assert reached == [[0, 13, 13], [0, 13, 14], [0, 13, 15], [0, 14, 13]]


def test_winograd_keeps_an_outlier_in_its_windows():
    x, w = WINOGRAD[0]
    changed = x.copy()
    changed[0, 14, 14] = 1e6
    before, after = np.array(convolve(x, w)), np.array(convolve(changed, w))
    before[0, 13:16, 13:16] = after[0, 13:16, 13:16] = 0
    assert_close(after, before)


@pytest.mark.parametrize("weights", ["ones", "random"])
def test_winograd_gives_zero_for_a_window_of_zeros(weights):
    x, w = WINOGRAD[0]
    mask = np.ones_like(x)
    mask[:, 9:23, 9:23] = 0
    y = convolve(mask, np.ones_like(w) if weights == "ones" else w)
    assert (np.asarray(y) == 0).all(-1).sum((1, 2)).tolist() == [144, 144]


@pytest.mark.slow(except_for=["1"])
@pytest.mark.parametrize("groups", [1, 64])
def test_bits_depend_on_neither_the_run_nor_the_cores(groups):
    operands, geometry = layer((8, 24, 24, 64), (3, 3), 64, groups=groups)

    def run(cores):
        with override_target(cores=cores):
            return jax.tree.leaves(run_conv(ops.conv_general_dilated, operands, geometry))

    first, *others = map(run, (1, 64, 64))
    for other in others:
        for got, want in zip(other, first, strict=True):
            np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("groups", [1, 32])
def test_scratch_does_not_grow_with_the_batch(groups):
    def conv(x, w):
        return ops.conv_general_dilated(x, w, (1, 1), "SAME", None, None, NHWC, groups)

    def extra_bytes(batch):
        cotangent = batch * 32**3 * 4
        return temporary_bytes(conv, (batch, 32, 32, 32), (3, 3, 32 // groups, 32)) - cotangent

    with override_target(cores=2):
        assert extra_bytes(160) < 8 << 20


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_channels_first_is_transposed_only_at_the_end_of_a_chain(dtype):
    x, w = (np.sign(normal(*shape)).astype(dtype) for shape in ((3, 21, 37, 31), (21, 1, 3, 3)))

    def chain(conv, x):
        for _ in range(2):
            x = jax.nn.relu(conv(x, w, (1, 1), "SAME", feature_group_count=21))
        return x

    step = compiled(partial(chain, ops.conv_general_dilated), x)
    assert_close(step(x), chain(lax.conv_general_dilated, x), 0)
    assert step.as_text().count('custom_call_target="flax_xla_ops_swap_last_dims') == 1

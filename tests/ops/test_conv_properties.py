"""Random geometries against lax and NumPy, on one device and on meshes."""

from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax import lax

from flax_xla_ops import ops
from flax_xla_ops._core.jaxprs import call_replacing_primitive
from flax_xla_ops._lowering.partitioning import UNPARTITIONED
from flax_xla_ops._lowering.portable.conv.convolve import convolve
from flax_xla_ops._lowering.portable.conv.planner import Plan
from flax_xla_ops._lowering.portable.conv.space_to_depth import (
    space_to_depth,
    space_to_depth_problem,
)
from flax_xla_ops._lowering.portable.conv.winograd import WINOGRAD
from tests.helpers import assert_close, mesh_of, normal, with_gradients
from tests.ops.references import conv_and_gradients

pytestmark = pytest.mark.optimised

# (groups, inputs, outputs) that lead to each of the planner's rules.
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
    by_batch = shuffle and draw(st.integers(0, 4)) == 4
    batch = draw(st.sampled_from(batches))
    x = normal(*((groups * batch, inputs) if by_batch else (batch, groups * inputs)), *size)
    w = normal(groups * outputs, inputs, *window)
    operands = x.transpose(np.argsort(numbers[0])), w.transpose(np.argsort(numbers[1]))
    counts = (1, groups) if by_batch else (groups, 1)
    return operands, (strides, padding, lhs_dilation, dilation, numbers, *counts)


def run(conv, operands, geometry):
    return jax.jit(with_gradients(lambda x, w: conv(x, w, *geometry)))(*operands)


def by_definition(operands, geometry):
    shape = jax.eval_shape(lambda *a: lax.conv_general_dilated(*a, *geometry), *operands).shape
    exact = conv_and_gradients(*operands, normal(*shape, seed=1), *geometry)
    return jax.tree.map(lambda array: array.astype("float32"), exact)


@settings(max_examples=3 * settings().max_examples)
@given(convolutions(ranks=(2, 1, 2, 3, 0)))
def test_values_and_gradients_match_lax(case):
    assert_close(run(ops.conv_general_dilated, *case), run(lax.conv_general_dilated, *case))


@given(convolutions(ranks=(1, 2)))
def test_values_and_gradients_match_the_definition(case):
    assert_close(run(ops.conv_general_dilated, *case), by_definition(*case))


@given(
    convolutions(sizes=(8, 4, 12), batches=(4,), shuffle=False),
    st.sampled_from([{"d": 4}, {"d": 2, "e": 2}, {"d": 2, "e": 4}]),
    st.data(),
)
def test_any_split_gives_the_one_device_result(case, sizes, data):
    (x, w), geometry = case
    want = run(ops.conv_general_dilated, (x, w), geometry)

    def split(array, dims):
        spec = [None] * array.ndim
        for axis, size in sizes.items():
            free = [d for d in dims if spec[d] is None and array.shape[d] % size == 0]
            if (dim := data.draw(st.sampled_from([*free, None]))) is not None:
                spec[dim] = axis
        return jax.device_put(array, jax.P(*spec))

    with mesh_of(**sizes):
        operands = split(x, [2, *range(x.ndim)]), split(w, (0, 1))
        assert_close(run(ops.conv_general_dilated, operands, geometry), want)


@settings(max_examples=settings().max_examples // 2)
@given(st.data())
def test_winograd_at_any_window_stride_and_padding(data):
    """On sizes too small for the planner to choose it."""

    def pick(*values):
        return data.draw(st.sampled_from(values))

    step, taps = pick(2, 1, 3), pick(2, 3, 4)
    strides, lhs_dilation = pick(((step,) * 2, (1, 1)), ((1, 1), (step,) * 2))
    window = [taps * step - pick(*range(step)) for _ in range(2)]
    padding = [(pick(1, 0, 2, 5, -1), pick(1, 0, 4)) for _ in range(2)]
    operands = normal(2, pick(13, 14), pick(15, 16), 2), normal(*window, 2, 3)
    geometry = strides, padding, lhs_dilation, (1, 1), ("NHWC", "HWIO", "NHWC")

    def by_winograd(problem):
        assume(len(set(space_to_depth_problem(problem).window)) == 1 and problem.taps > 1)
        assume(space_to_depth_problem(problem).window[0] in (2, 3, 4))
        return Plan(space_to_depth(WINOGRAD), "")

    def forced(x, w):
        lowered = partial(convolve, partitioning=UNPARTITIONED, planner=by_winograd)
        return call_replacing_primitive(lax.conv_general_dilated_p, lowered, stock, x, w)

    stock = with_gradients(lambda x, w: lax.conv_general_dilated(x, w, *geometry))
    assert_close(jax.jit(forced)(*operands), jax.jit(stock)(*operands), 5e-5)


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
    assert_close(
        run(ops.conv_transpose, (x, w), geometry), run(lax.conv_transpose, (x, w), geometry)
    )

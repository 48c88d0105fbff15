"""Winograd's algorithm on random geometries, against lax."""

from functools import partial

import jax
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax import lax

from flax_xla_ops._core.jaxprs import call_replacing_primitive
from flax_xla_ops._lowering.partitioning import UNPARTITIONED
from flax_xla_ops._lowering.portable.conv.convolve import convolve
from flax_xla_ops._lowering.portable.conv.planner import Plan
from flax_xla_ops._lowering.portable.conv.space_to_depth import (
    space_to_depth,
    space_to_depth_problem,
)
from flax_xla_ops._lowering.portable.conv.winograd import WINOGRAD
from tests.helpers import assert_close, normal, with_gradients

pytestmark = pytest.mark.optimised


@pytest.mark.slow
@settings(max_examples=settings().max_examples // 2)
@given(st.data())
def test_winograd_at_any_window_stride_and_padding(data):
    """Forces Winograd on sizes too small for the planner to choose it."""

    def pick(*values):
        return data.draw(st.sampled_from(values))

    step, taps = pick(2, 1, 3), pick(2, 3, 4)
    strides, lhs_dilation = pick(((step,) * 2, (1, 1)), ((1, 1), (step,) * 2))
    window = [taps * step - pick(*range(step)) for _ in range(2)]
    padding = [(pick(1, 0, 2, 5, -1), pick(1, 0, 4)) for _ in range(2)]
    operands = normal(2, pick(13, 14), pick(15, 16), 2), normal(*window, 2, 3)
    geometry = strides, padding, lhs_dilation, (1, 1), ("NHWC", "HWIO", "NHWC")

    def plan_winograd(problem):
        assume(len(set(space_to_depth_problem(problem).window)) == 1 and problem.taps > 1)
        assume(space_to_depth_problem(problem).window[0] in (2, 3, 4))
        return Plan(space_to_depth(WINOGRAD), "")

    def forced(x, w):
        lowered = partial(convolve, partitioning=UNPARTITIONED, planner=plan_winograd)
        return call_replacing_primitive(lax.conv_general_dilated_p, lowered, stock, x, w)

    stock = with_gradients(lambda x, w: lax.conv_general_dilated(x, w, *geometry))
    assert_close(jax.jit(forced)(*operands), jax.jit(stock)(*operands), 5e-5)

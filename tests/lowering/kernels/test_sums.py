"""The kernel for sums over pixels, through batch norm and biases."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flax_xla_ops import nnx, ops
from flax_xla_ops.ops._sums import sum_each
from tests.helpers import assert_close, normal
from tests.lowering.kernels.targets import generate_for, widths


@settings(max_examples=settings().max_examples // 2)
@given(
    st.sampled_from([(2053,), (3, 701), (7, 19, 23), (1, 2, 1031), (211, 11)]),
    st.sampled_from([5, 8, 37, 130]),
    widths,
)
def test_sums_match_float64(pixels, channels, width):
    x, dims = normal(*pixels, channels) + 1, tuple(range(len(pixels)))

    def add_up(x):
        return sum_each([x, x * x], dims)

    with generate_for(width):
        assert [op.path for op in ops.explain(add_up, x).ops] == ["kernel"]
        got = jax.jit(add_up)(x)
    exact = [(x.astype("float64") ** power).sum(dims, keepdims=True) for power in (1, 2)]
    assert_close(got, [total.astype("float32") for total in exact], 1e-6)


def test_a_long_sum_does_not_stall():
    (total,) = sum_each([np.full((1 << 21, 4), 0.1, "float32")], [0])
    np.testing.assert_allclose(total, np.float32(0.1) * 2.0**21, rtol=1e-5)


@pytest.mark.parametrize("norm", [True, False], ids=["batch norm", "bias"])
def test_the_sums_of_a_backward_pass_take_in_the_activations_mask(norm):
    rngs = nnx.Rngs(0)
    layer = nnx.BatchNorm(16, rngs=rngs) if norm else nnx.Conv(16, 16, (1, 1), rngs=rngs)
    graph, params, rest = nnx.split(layer, nnx.Param, ...)

    def loss(params, x, g):
        return (jax.nn.relu(nnx.merge(graph, params, rest, copy=True)(x)) * g).sum()

    x = normal(4, 16, 16, 16)
    sums = [op for op in ops.explain(jax.grad(loss), params, x, x).ops if op.op == "sums"]
    assert {op.path for op in sums} == {"kernel"}
    assert "select" in sums[-1].fused

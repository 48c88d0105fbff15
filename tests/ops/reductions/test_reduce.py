"""``reduce``."""

from functools import reduce

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from flax_xla_ops import ops, xla
from tests.helpers import assert_close, normal, with_gradients
from tests.ops.reductions.helpers import X


@pytest.mark.parametrize("count", [0, 1, 17, 32, 33, 64, 1100])
def test_reduce_keeps_the_order_and_applies_the_initial_value_once(count):
    def compose(f, g):
        """Composes two affine maps, each given as (slope, offset)."""
        return f[0] * g[0], f[1] * g[0] + g[1]

    slopes, offsets = 1 + normal(2, count) / 50, normal(2, count, seed=1)
    got = ops.reduce((slopes, offsets), (2.0, 3.0), compose, (1,))
    start = np.full(2, 2, "float32"), np.full(2, 3, "float32")
    assert_close(got, reduce(compose, zip(slopes.T, offsets.T, strict=True), start))


@pytest.mark.parametrize("function", [lax.max, lax.min, lax.add, lax.mul])
def test_reduce_shares_ties_as_lax_does(function):
    x = jnp.array([[1.0, 1.0, 0.0], [0.0, 0.0, 2.0]])
    start = {lax.max: -np.inf, lax.min: np.inf, lax.add: 0.0, lax.mul: 1.0}[function]
    ours, stock = (
        with_gradients(lambda x, m=m: m.reduce(x, start, function, (1,))) for m in (ops, lax)
    )
    assert_close(ours(x), stock(x))


def test_eager_calls_compile_once():
    traces = []

    def reducer(a, b):
        traces.append(None)
        return a + 2 * b

    for _ in range(3):
        xla.xla_reduce(X, 0.0, [0], reducer)
    assert len(traces) == 1

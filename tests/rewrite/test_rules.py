"""Swapped primitives give the stock results, at any depth and on any mesh."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

from flax_xla_ops import accelerate, ops
from tests.helpers import assert_close, mesh_of, normal, with_gradients
from tests.meshes import each_kind
from tests.rewrite.helpers import (
    NESTED_CONVS,
    W,
    X,
    assert_swapped,
    assert_swapped_with_gradients,
    conv,
)


def window(start, reducer, *geometry):
    return lambda x: lax.reduce_window(x, start, reducer, *geometry)


OPS = {
    "max": lambda x: nnx.max_pool(x.round() + x - lax.stop_gradient(x), (3,), (2,), "SAME"),
    "min, channels first": window(np.inf, lax.min, (1, 1, 2), (1, 1, 1), "VALID"),
    "average": lambda x: nnx.avg_pool(x, (3,), (2,), "SAME"),
    "global average": lambda x: nnx.avg_pool(x, (6,)),
    "dilated sum": window(0.0, lax.add, (2, 2, 1), (1, 3, 1), "SAME", None, (2, 1, 1)),
    "sort": lambda x: jnp.sort(x, 1),
    "top_k": lambda x: lax.top_k(x, 2)[0],
}


@pytest.mark.slow(except_for=["min, channels first"])
@pytest.mark.parametrize("name", OPS)
def test_ops_and_their_gradients(name):
    assert_swapped_with_gradients(OPS[name], X)


def test_forward_mode_and_vmap():
    def f(x):
        return nnx.max_pool(conv(x, W), (2,))

    def transformed(f, x):
        return jax.vmap(lambda x: jax.jvp(f, (x,), (x * x,)))(x[:, None])

    def both(x):
        return accelerate(transformed)(f, x), transformed(accelerate(f), x)

    assert_swapped(both, lambda x: (transformed(f, x),) * 2, X)


@pytest.mark.parametrize("name", NESTED_CONVS)
def test_nested_functions(name):
    assert_swapped_with_gradients(NESTED_CONVS[name], X, W)


def conv_twice(loop, x, w):
    return loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, conv(c[1], w)), (0, x))[1]


def test_while_loops():
    f = partial(conv_twice, lax.while_loop)
    assert_swapped(accelerate(f), f, X, W)
    gradient = accelerate(jax.grad(lambda x, w: conv_twice(ops.while_loop, x, w).sum()))
    assert_close(gradient(X, W), jax.jit(jax.grad(lambda x: conv(conv(x, W), W).sum()))(X))
    assert gradient.report(X, W).swapped


@pytest.mark.slow(except_for=["False-explicit"])
@each_kind
@pytest.mark.parametrize("manual", [False, True])
def test_meshes(kind, manual):
    def f(x, w):
        return nnx.avg_pool(nnx.max_pool(conv(x, w), (2,)), (2,), (2,))

    w = normal(3, 4, 2)
    with mesh_of(kind, d=2):
        if manual:
            f = jax.shard_map(f, in_specs=(jax.P("d"), jax.P()), out_specs=jax.P("d"))
        args = jax.device_put((X, w), (jax.P("d"), jax.P()))
        got, want = assert_swapped_with_gradients(f, *args)
        assert got[0][0].sharding.is_equivalent_to(want[0][0].sharding, 3)
        assert "pool_scatter" in str(jax.make_jaxpr(accelerate(with_gradients(f)))(*args))
        assert len(accelerate(f).report(*args).swapped) == 3


@pytest.mark.parametrize("name", ["plain", "jit", "scan", "custom_vjp"])
def test_nan_stays_in_its_member_of_a_vmap(name):
    x, w = normal(2, 1, 6, 4), normal(2, 3, 4, 4)
    x[0] = w[0] = np.nan
    f = jax.vmap(NESTED_CONVS.get(name, conv))
    y, (x_grad, _) = accelerate(with_gradients(f))(x, w)
    assert np.isfinite(y[1]).all()
    assert np.isfinite(x_grad[1]).all()

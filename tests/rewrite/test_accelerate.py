"""``accelerate`` as a wrapper: of methods, of jitted functions, and under transformations."""

import inspect
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from flax_xla_ops import accelerate
from tests.helpers import assert_close, mesh_of, with_gradients
from tests.rewrite.helpers import W, X, assert_swapped, conv


def test_methods_and_metadata():
    class Scaler:
        def __init__(self):
            self.total = jnp.zeros(())

        @accelerate
        def add(self, x, times=1):
            """Adds."""
            self.total += times * x
            return self

    scaler = Scaler()
    assert scaler.add(np.ones(())).add(x=np.ones(()), times=3) is scaler
    assert scaler.total == 4
    assert (scaler.add.__name__, scaler.add.__doc__) == ("add", "Adds.")
    assert list(inspect.signature(scaler.add).parameters) == ["x", "times"]
    assert scaler.add.report(1.0).swapped == []
    with pytest.raises(TypeError, match="Pass the function itself"):
        accelerate(X)


def test_a_jitted_function_keeps_its_options():
    traces = []

    def f(x, axis, scale):
        traces.append(axis)
        return jnp.sort(x, axis) * scale

    with mesh_of(d=2):
        rows = jax.NamedSharding(jax.sharding.get_mesh(), jax.P("d"))
    options = {"static_argnums": 1, "donate_argnums": 0, "out_shardings": rows}
    fast = accelerate(jax.jit(f, **options))
    for scale in 2.0, 3.0:
        x = jax.device_put(X, rows)
        assert_close(fast(x, 1, scale), np.sort(X, 1) * scale)
        assert x.is_deleted()
    assert traces == [1]
    pool = jax.jit(lambda x: nnx.avg_pool(x, (3,), (2,), "SAME"), in_shardings=rows)
    assert accelerate(pool)(X).sharding == rows


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_follows_the_mesh_to_other_devices(wrap):
    fast = accelerate(wrap(lambda x: nnx.max_pool(x, (2,))))
    for devices in jax.devices()[:2], jax.devices()[2:4]:
        with jax.set_mesh(jax.sharding.Mesh(devices, "d")):
            assert fast(X).devices() == set(devices)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_closes_over_tracers(wrap):
    def loss(accelerate, w):
        return accelerate(wrap(lambda x: conv(x, w)))(X).sum()

    assert_swapped(
        *(jax.grad(partial(loss, transform)) for transform in (accelerate, lambda f: f)), W
    )


def test_exports_with_a_symbolic_batch():
    f = with_gradients(lambda x: nnx.avg_pool(nnx.max_pool(conv(x, W), (2,)), (2,), (2,)).sum())
    kind = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 6, 4"), X.dtype)
    assert not accelerate(f).report(kind).left
    assert_close(jax.export.export(jax.jit(accelerate(f)))(kind).call(X), jax.jit(f)(X))

"""The bytes that sharded layers send between devices, read from the compiled programs."""

from functools import partial

import flax.nnx
import jax
import pytest

from flax_xla_ops import nnx
from tests.helpers import AXIS_TYPES, assert_close, mesh_of, normal, traffic, with_gradients


def conv(inputs, outputs, size, stride=1, kind="Conv", **options):
    def make(nn):
        return getattr(nn, kind)(inputs, outputs, (size, size), stride, rngs=nnx.Rngs(0), **options)

    return inputs, make


def pool(name, size, stride, padding="SAME"):
    window = {"window_shape": (size, size), "strides": (stride, stride), "padding": padding}
    return 16, lambda nn: nnx.Sequential(partial(getattr(nn, name), **window))


LAYERS = {
    "depthwise": conv(16, 16, 3, feature_group_count=16),
    "depthwise strided": conv(16, 16, 5, 2, feature_group_count=16, padding="VALID"),
    "depthwise wider than a shard": conv(16, 16, 11, feature_group_count=16),
    "multiplier": conv(16, 32, 3, feature_group_count=16, kernel_dilation=2),
    "grouped": conv(64, 64, 3, 2, feature_group_count=16),
    "fewer groups than devices": conv(32, 32, 3, feature_group_count=2),
    "pointwise": conv(16, 32, 1),
    "dense": conv(48, 48, 3),
    "transposed": conv(32, 16, 4, 2, "ConvTranspose"),
    "max pool": pool("max_pool", 3, 2),
    "average pool": pool("avg_pool", 3, 1),
    "global pool": pool("max_pool", 16, 1, "VALID"),
    "batch norm": (16, lambda nn: nn.BatchNorm(16, rngs=nnx.Rngs(0))),
}
SPECS = {"batch": jax.P("d"), "height": jax.P(None, "d"), "channels": jax.P(None, None, None, "d")}


def make_step(layer):
    graph, params, rest = nnx.split(layer, nnx.Param, ...)
    step = with_gradients(lambda params, x: nnx.merge(graph, params, rest, copy=True)(x))
    return partial(step, params)


@pytest.mark.slow(except_for=["depthwise-batch"])
@pytest.mark.parametrize("sharded_dim", SPECS)
@pytest.mark.parametrize("name", LAYERS)
def test_right_values_for_no_more_bytes_than_stock(name, sharded_dim):
    features, make = LAYERS[name]
    ours, stock = make_step(make(nnx)), make_step(make(flax.nnx))
    x = normal(8, 16, 16, features)
    want = jax.jit(stock)(x)
    with mesh_of():
        x = jax.device_put(x, SPECS[sharded_dim])
        assert_close(jax.jit(ours)(x), want)
        assert sum(traffic(ours, x).values()) <= sum(traffic(stock, x).values())


@pytest.mark.slow(except_for=["grouped-explicit"])
@pytest.mark.parametrize("kind", AXIS_TYPES)
@pytest.mark.parametrize("name", ["multiplier", "grouped", "fewer groups than devices"])
def test_groups_on_a_sharded_batch_only_sum_their_gradients(name, kind):
    features, make = LAYERS[name]
    with mesh_of(kind):
        x = jax.device_put(normal(8, 16, 16, features), jax.P("d"))
        assert set(traffic(make_step(make(nnx)), x)) == {"all-reduce"}


@pytest.mark.slow(except_for=["dense"])
@pytest.mark.parametrize("name", ["dense", "transposed", "fewer groups than devices"])
def test_kernel_gradient_with_rows_sharded_over_one_axis_of_two(name):
    """JAX 0.10's own dense convolution gives twice the gradient here."""
    features, make = LAYERS[name]
    x = normal(2, 8, 8, features)
    ours, want = make_step(make(nnx)), jax.jit(make_step(make(flax.nnx)))(x)
    with mesh_of(d=2, e=2):
        assert_close(jax.jit(ours)(jax.device_put(x, jax.P(None, "d"))), want)

"""Windows on spatial shards work after a halo exchange, and raise without one."""

from functools import partial

import flax.nnx
import jax
import pytest
from jax import P

from flax_xla_ops import linen, nnx, spmd
from tests.helpers import mesh_of, normal
from tests.linen.helpers import apply_per_shard
from tests.meshes import each_mesh
from tests.nnx.helpers import NORMAL_AFFINE, assert_sharded_matches_stock, make_layer, run_per_shard


@pytest.mark.slow(except_for=["('mixed', 2, 2)"])
@each_mesh
def test_a_convolution_split_by_height_with_halos(mesh):
    spec = P("e", "d")

    def ours():
        halos = partial(spmd.halo_exchange, axis_name="d", width=1, axis=1)
        conv = nnx.Conv(2, 2, (3, 3), padding=((0, 0), (1, 1)), rngs=nnx.Rngs(0))
        return nnx.Sequential(nnx.FullToShard(spec, pad="edge"), halos, conv, nnx.ShardToFull(spec))

    stock = partial(flax.nnx.Conv, 2, 2, (3, 3))
    assert_sharded_matches_stock(mesh, ours, lambda: stock(rngs=nnx.Rngs(0)), normal(2, 17, 3, 2))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["shards", "per shard"])
def test_a_split_is_tracked_through_downsampling(mode):
    """After pooling and a halo exchange, a shard has as many rows as it began with."""
    spec = P(None, "d")

    def layers(nn, *halos):
        rngs, padding = nnx.Rngs(0), "VALID" if halos else "SAME"
        return nnx.Sequential(
            partial(nn.avg_pool, window_shape=(2,), strides=(2,)),
            *halos,
            nn.Conv(3, 3, 3, padding=padding, rngs=rngs),
            nn.LayerNorm(3, reduction_axes=(1, 2), **NORMAL_AFFINE, rngs=rngs),
        )

    def ours():
        model = layers(nnx, partial(spmd.halo_exchange, axis_name="d", width=1, axis=1))
        if mode == "per shard":
            return nnx.PerShard(model, spec, spec)
        return nnx.Sequential(nnx.FullToShard(spec), model, nnx.ShardToFull(spec))

    assert_sharded_matches_stock(("auto", 4, 1), ours, partial(layers, flax.nnx), normal(2, 16, 3))


ERRORS = {
    "window of 3 at stride 1 crosses the": lambda: run_per_shard(
        [partial(nnx.max_pool, window_shape=(2,), strides=(2,)), make_layer(nnx.Conv, 2, 2, 3)],
        normal(16, 2),
    ),
    "window of 3 at stride 1 crosses the shards": lambda: run_per_shard(
        [lambda x: x.reshape(1, -1, 2), make_layer(nnx.Conv, 2, 2, 3)],
        normal(1, 8, 3, 2),
        P(None, "d"),
    ),
    "window of 2 at stride 2 crosses the": lambda: run_per_shard(
        make_layer(nnx.Conv, 2, 2, 2, 2, padding="CAUSAL")
    ),
    "window of 2 at stride 1 crosses": lambda: run_per_shard(
        make_layer(nnx.Conv, 2, 2, 2, padding="VALID")
    ),
    "window of 3 at stride 1 crosses": lambda: run_per_shard(make_layer(nnx.Conv, 2, 2, 3)),
    "window of 4 at stride 2 crosses": lambda: run_per_shard(
        make_layer(nnx.ConvTranspose, 2, 2, 4, 2)
    ),
    "window of 2 at stride 2 crosses": lambda: run_per_shard(
        partial(nnx.avg_pool, window_shape=(2,), strides=(2,)), normal(12, 2)
    ),
    "crosses the shards' edges": lambda: apply_per_shard(linen.Conv(2, 3)),
}


@pytest.mark.parametrize("message", ERRORS)
def test_error_messages(message):
    with mesh_of(), pytest.raises(ValueError, match=message):
        jax.eval_shape(ERRORS[message])

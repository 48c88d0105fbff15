"""Our Linen layers on shards and in ``PerShard``, against stock Flax on one device."""

from functools import partial

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from flax_xla_ops import linen
from tests.helpers import mesh_of, normal
from tests.layers.helpers import KEY, ROWS, WEIGHTS
from tests.linen.helpers import apply_per_shard, assert_matches_stock, chain, network
from tests.meshes import each_kind


@pytest.mark.slow(except_for=["per shard-('explicit', 4, 1)"])
@pytest.mark.parametrize("mesh", [None, ("auto", 4, 2), ("explicit", 4, 1)], ids=str)
@pytest.mark.parametrize("mode", ["between conversions", "per shard"])
def test_on_an_uneven_batch(mesh, mode):
    def ours():
        if mode == "per shard":
            return linen.PerShard(linen.Sequential(network(linen)), ROWS, ROWS)
        return chain(
            [linen.FullToShard(ROWS, pad="edge"), *network(linen), linen.ShardToFull(ROWS)]
        )

    assert_matches_stock(ours, lambda: chain(network(flax.linen)), normal(5, 4, 2), mesh, 5e-5)


@each_kind
def test_param_specs_shard_a_plain_layer(kind):
    def ours():
        specs = {"kernel": P(None, "d"), "bias": ROWS}
        return linen.PerShard(linen.Dense(8, **WEIGHTS), P(), P(None, "d"), param_specs=specs)

    assert_matches_stock(ours, partial(flax.linen.Dense, 8, **WEIGHTS), normal(2, 3), (kind, 4, 1))


class Random(linen.Module):
    @linen.compact
    def __call__(self, x):
        drop = linen.Dropout(0.5, deterministic=False)
        noise = jax.random.normal(self.make_rng("noise"), x.shape)
        return drop(x), drop(jnp.ones(x.shape)), noise, x * linen.ReplicaId("d")()


def test_random_numbers_on_shards():
    rngs = {"dropout": KEY, "noise": KEY}
    layer = linen.PerShard(Random(), ROWS, (ROWS, P(), ROWS, ROWS))
    with mesh_of():
        masked, shared, noise, ids = jax.jit(layer.apply)({}, jnp.ones((4, 64)), rngs=rngs)
    assert len(np.unique(masked, axis=0)) == len(np.unique(noise, axis=0)) == 4
    assert (shared.shape, set(np.unique(shared))) == ((1, 64), {0, 2})
    np.testing.assert_array_equal(np.asarray(ids)[:, 0], range(4))


ERRORS = {
    "module is stock Flax's BatchNorm": lambda: apply_per_shard(flax.linen.BatchNorm(False)),
    "Use flax_xla_ops.linen.Dropout": lambda: apply_per_shard(
        flax.linen.Dropout(0.5, deterministic=False)
    ),
    "has no variable": lambda: apply_per_shard(linen.Dense(2), param_specs={"weight": ROWS}),
}


@pytest.mark.parametrize("message", ERRORS)
def test_error_messages(message):
    with mesh_of(), pytest.raises(ValueError, match=message):
        jax.eval_shape(ERRORS[message])

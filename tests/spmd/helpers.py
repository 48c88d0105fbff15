"""What several test files of ``spmd`` share."""

import jax
import jax.numpy as jnp
from jax import P

from flax_xla_ops.spmd import all_reduce, full_to_shard, per_shard, shard_to_full
from tests.helpers import normal

BOTH_AXES = ("e", "d")


def shard_map_rows(f, in_specs=None, out_specs=None, **options):
    """Calls ``jax.shard_map``, with specs that split the first dimension over ``d`` by default."""
    in_specs, out_specs = (P("d") if s is None else s for s in (in_specs, out_specs))
    return jax.shard_map(f, in_specs=in_specs, out_specs=out_specs, **options)


def sharded_normal(*shape, **options):
    return jax.device_put(normal(*shape, **options), P("d"))


def list_collectives(result):
    return sorted((c.op, c.axes, c.bytes, c.count) for c in result.collectives)


def sharded_matmul(x, w):
    xs, ws = full_to_shard((x, w), (P("d", "e"), P("e")))
    return shard_to_full(per_shard(lambda x, w: all_reduce(x @ w, "e"))(xs, ws), P("d"))


def padded_ones(count, pad="zeros"):
    return full_to_shard(jnp.ones((count, 2)), P("d"), pad=pad)


def five_padded_rows():
    return full_to_shard(jnp.ones(5), P("d"), pad="zeros")

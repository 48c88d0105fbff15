"""``OpSharding`` protos and checks that the tests of ops on several devices share."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from flax_xla_ops import xla
from flax_xla_ops.spmd import shard_to_full
from tests.helpers import mesh_of

ALL = ("d", "e")
GRID = np.arange(8).reshape(4, 2)
MANUAL, MAXIMAL = b"\x08\x04", bytes.fromhex("08011a0101220102")
REPLICAS = b"\x30\x01"  # replicate_on_last_tile_dim


def packed_field(number, values):
    return bytes([number << 3 | 2, len(values), *values])


def tiled(grid, more_fields=b""):
    """Returns an OpSharding's bytes, encoded here so as not to depend on our parser."""
    tiles, devices = packed_field(3, np.shape(grid)), packed_field(4, np.ravel(grid))
    return b"\x08\x03" + tiles + devices + more_fields


def iota(tiles, dims, order):
    return b"\x08\x03" + packed_field(3, tiles) + packed_field(9, dims) + packed_field(10, order)


def stack_shards(xs):
    """Returns the local arrays, stacked in the mesh's order."""
    return shard_to_full(xs[None], P(ALL), (jax.sharding.get_abstract_mesh().size, *xs.shape))


def to_shard(x, sharding=None, **options):
    return xla.xla_spmd_full_to_shard_shape(x, sharding or tiled(GRID), **options)


def assert_raises_under_grad(f, message):
    with mesh_of(d=4, e=2), pytest.raises((ValueError, TypeError), match=message):
        jax.jit(jax.grad(f))(jnp.ones((4, 4)))

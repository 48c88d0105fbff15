"""The sharding annotation, and the conversions between full arrays and shards."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from flax_xla_ops import xla
from flax_xla_ops.spmd import full_to_shard
from tests.helpers import mesh_of, normal
from tests.meshes import assert_same_as_plain, each_kind, each_mesh
from tests.xla.devices import (
    GRID,
    MANUAL,
    MAXIMAL,
    REPLICAS,
    assert_raises_under_grad,
    iota,
    packed_field,
    stack_shards,
    tiled,
    to_shard,
)

# Each sharding for the mesh d=4, e=2, and the devices that hold each tile.
SHARDINGS = {
    "tiled": (tiled(GRID), GRID),
    "transposed": (tiled(GRID.T), GRID.T),
    "iota": (iota([2, 4], [4, 2], [1, 0]), GRID.T),
    "two axes on one dimension": (tiled(GRID.T.reshape(8, 1)), GRID.T.reshape(8, 1)),
    "partly replicated": (tiled(GRID[None], REPLICAS), GRID[None]),
    "replicated subgroup": (tiled(GRID.T[:, None], packed_field(8, [0])), GRID.T[:, None]),
    "replicated": (b"", GRID[None, None]),
    "maximal": (MAXIMAL, GRID[None, None]),
    "spec": (P("e", "d"), GRID.T),
}
# The tiles of these do not follow the mesh's axes.
UNALIGNED_SHARDINGS = {
    "reversed": (tiled(GRID[::-1]), GRID[::-1]),
    "halves of an axis": (tiled(GRID.reshape(2, 2, 2), REPLICAS), GRID.reshape(2, 2, 2)),
}


def expected_tile(device, device_grid, x):
    tiles = device_grid.shape[:2]
    i, j = np.argwhere(device_grid == device)[0][:2]
    padded = np.pad(x, [(0, -size % count) for size, count in zip(x.shape, tiles, strict=True)])
    return np.split(np.split(padded, tiles[0])[i], tiles[1], 1)[j]


@each_kind
@pytest.mark.parametrize("name", SHARDINGS)
def test_sharding_puts_each_tile_on_its_device(kind, name):
    sharding, device_grid = SHARDINGS[name]
    x = normal(8, 4)
    with mesh_of(kind, d=4, e=2):
        y = jax.jit(lambda x: xla.XlaSharding(input=x, sharding=sharding))(x)
        devices = list(jax.sharding.get_mesh().devices.flat)
    for shard in y.addressable_shards:
        np.testing.assert_array_equal(
            shard.data, expected_tile(devices.index(shard.device), device_grid, x)
        )


@each_kind
def test_sharding_keeps_manual_and_unspecified_dimensions(kind):
    with mesh_of(kind, d=4, e=2):
        x = jax.device_put(normal(8, 4), P(None, "e"))
        rows = tiled(GRID[:, None], REPLICAS)
        for y, local in [
            (xla.xla_sharding(x, rows, [1]), (2, 2)),
            (xla.xla_sharding(x, MANUAL), (8, 2)),
            (xla.xla_sharding(x, UNALIGNED_SHARDINGS["reversed"][0]), (2, 2)),
        ]:
            assert y.addressable_shards[0].data.shape == local
        assert xla.xla_sharding(full_to_shard(x, P("d")), MANUAL).shape == (2, 4)


@pytest.mark.slow(except_for=["iota-explicit"])
@each_kind
@pytest.mark.parametrize("name", SHARDINGS | UNALIGNED_SHARDINGS)
def test_conversions_pad_with_zeros_and_trim_again(kind, name):
    sharding, device_grid = (SHARDINGS | UNALIGNED_SHARDINGS)[name]
    x = normal(5, 7)

    def squared(x):
        xs = xla.xla_spmd_full_to_shard_shape(x, sharding)
        return xla.xla_spmd_shard_to_full_shape(xs * xs, sharding, [5, 7])

    assert_same_as_plain((kind, 4, 2), squared, jnp.square, x)
    with mesh_of(kind, d=4, e=2):
        held = jax.jit(lambda x: stack_shards(xla.xla_spmd_full_to_shard_shape(x, sharding)))(x)
    np.testing.assert_array_equal(
        held, [expected_tile(device, device_grid, x) for device in range(8)]
    )


@each_kind
def test_one_dimension_at_a_time(kind):
    rest = tiled(GRID.T[None], packed_field(8, [4]))  # columns, within manual rows

    def doubled(x):
        rows = xla.xla_spmd_full_to_shard_shape(x, tiled(GRID), dim=0)
        tiles = xla.xla_spmd_full_to_shard_shape(rows, rest, dim=1)
        assert (rows.shape, tiles.shape) == ((2, 7), (2, 4))
        rows = xla.xla_spmd_shard_to_full_shape(2 * tiles, rest, [2, 7], dim=1)
        return xla.xla_spmd_shard_to_full_shape(rows, tiled(GRID), [5, 7], dim=0)

    assert_same_as_plain((kind, 4, 2), doubled, lambda x: 2 * x, normal(5, 7))


@pytest.mark.slow(except_for=["('mixed', 2, 2)"])
@each_mesh
def test_tensorflow_code_ports_line_by_line(mesh):
    rows, columns = (1, 1) if mesh is None else mesh[1:]
    grid = np.arange(rows * columns).reshape(rows, columns)

    def ported(x, w):
        xs = xla.xla_spmd_full_to_shard_shape(xla.xla_sharding(x, b""), tiled(grid))
        ws = xla.xla_spmd_full_to_shard_shape(w, tiled(grid.T[:, None], REPLICAS))
        ys = xla.XlaAllReduce(
            input=xla.xla_einsum(xs, ws, "ab,bc->ac"),
            group_assignment=grid,
            reduce_op="Add",
            mode="CrossReplica",
        )
        ys = xla.xla_pad(xla.xla_sort(ys), 1.0, pads, [0, 0], [0, 0])
        return xla.xla_spmd_shard_to_full_shape(ys, tiled(grid[:, None], REPLICAS), [17, 4])

    def plain(x, w):
        return jnp.pad(jnp.sort(x @ w), [(0, 0), (1, 0)], constant_values=1)

    pads = jnp.array([0, 1])
    assert_same_as_plain(mesh, ported, plain, normal(17, 5), normal(5, 3))


MISTAKES = {
    "still varies over mesh axis 'e'": lambda x: xla.xla_spmd_shard_to_full_shape(
        to_shard(x), tiled(GRID[:, None], REPLICAS), [4, 2]
    ),
    "full_shape is": lambda x: xla.xla_spmd_shard_to_full_shape(to_shard(x), tiled(GRID), [9, 4]),
    "but the mesh has 8": lambda x: to_shard(x, tiled(GRID[:2])),
    "tiles 1 dimensions, but the array has rank 2": lambda x: to_shard(x, tiled(GRID.ravel())),
    "do not fill": lambda x: to_shard(x, iota([4, 2], [3, 2], [1, 0])),
    "has type 2": lambda x: to_shard(x, b"\x08\x02"),
    "dim is 2": lambda x: to_shard(x, dim=2),
    "unspecified_dims is": lambda x: xla.xla_sharding(x, b"", [2]),
    "cannot form": lambda x: xla.xla_sharding(x, UNALIGNED_SHARDINGS["halves of an axis"][0]),
    "uneven": lambda x: xla.xla_sharding(x[:3], tiled(GRID)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named_under_grad(message):
    assert_raises_under_grad(MISTAKES[message], message)

"""XLA's ``OpSharding``, interpreted on a mesh.

A device's id is its position in the mesh, in row-major order.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from jax.sharding import AbstractMesh

from flax_xla_ops._core.specs import count_shards
from flax_xla_ops.xla._arguments.protos import parse_proto
from flax_xla_ops.xla._arguments.types import Proto

MeshAxes: TypeAlias = tuple[str, ...]

# The values of OpSharding.Type.
_REPLICATED, _MAXIMAL, _TUPLE, _TILED, _MANUAL = range(5)


@dataclass(frozen=True)
class Tiling:
    """Which tile of an array each device of a mesh holds.

    Attributes:
        mesh: The mesh.
        tiles: The number of tiles along each dimension.
        coordinates: Shape ``[dimension, device]``. The position of each device's tile.
        manual_axes: The mesh axes over which the array is per-shard already.
    """

    mesh: AbstractMesh
    tiles: tuple[int, ...]
    coordinates: np.ndarray
    manual_axes: MeshAxes = ()

    def find_axes(self, dim: int) -> MeshAxes | None:
        """Returns the mesh axes that shard ``dim`` in exactly this way, or ``None`` if none do."""
        return find_indexing_axes(self.coordinates[dim], self.mesh)

    def find_axes_up_to_device_order(self) -> list[MeshAxes] | None:
        """Returns mesh axes for each dimension that give these tiles, perhaps on other devices."""
        rank = len(self.tiles)
        exact = [self.find_axes(dim) for dim in range(rank)]
        if None not in exact:
            return [axes or () for axes in exact]
        names = [name for name, size in self.mesh.shape.items() if size > 1]
        # Try each mesh axis on each dimension. The extra choice leaves it unused.
        for assignment in itertools.product(range(rank + 1), repeat=len(names)):
            dim_axes = [
                tuple(name for name, at in zip(names, assignment, strict=True) if at == dim)
                for dim in range(rank)
            ]
            if tuple(count_shards(self.mesh, axes) for axes in dim_axes) == self.tiles:
                return dim_axes
        return None


def parse_tiling(name: str, value: Proto, rank: int, mesh: AbstractMesh) -> Tiling:
    """Returns the tiling that an ``OpSharding`` describes. On one device it is always one tile."""
    proto = parse_proto(name, value, "OpSharding")
    if proto.type == _TUPLE and len(proto.tuple_shardings) == 1:
        proto = proto.tuple_shardings[0]
    if proto.type not in (_REPLICATED, _MAXIMAL, _TILED, _MANUAL):
        raise ValueError(
            f"{name} has type {proto.type}. Pass a replicated, maximal, tiled or manual sharding "
            "of one array."
        )
    num_devices = max(mesh.size, 1)
    ids = list(proto.tile_assignment_devices)
    if proto.type == _MAXIMAL and num_devices > 1 and not all(0 <= i < num_devices for i in ids):
        raise ValueError(f"{name} names device {ids}, but the mesh has {num_devices}.")
    grid = _parse_device_grid(name, proto, rank) if proto.type == _TILED else None
    if grid is None or num_devices == 1:
        manual_axes = mesh.axis_names if proto.type == _MANUAL else ()
        return Tiling(mesh, (1,) * rank, np.zeros((rank, num_devices), int), manual_axes)
    coordinates = locate_devices(name, grid, mesh)
    manual_axes = tuple(
        axis
        for dim, subgroup_type in enumerate(proto.last_tile_dims, rank)
        if subgroup_type == _MANUAL
        for axis in find_varying_axes(coordinates[dim], mesh)
    )
    return Tiling(mesh, grid.shape[:rank], coordinates[:rank], manual_axes)


def locate_devices(name: str, grid: np.ndarray, mesh: AbstractMesh) -> np.ndarray:
    """Returns the coordinates of each device in a ``grid`` of ids, as ``[dimension, device]``."""
    if sorted(grid.flat) != list(range(mesh.size)):
        raise ValueError(
            f"{name} lists devices {grid.ravel().tolist()}, but the mesh has {mesh.size}. "
            f"List each of 0 to {mesh.size - 1} once."
        )
    return np.array(np.unravel_index(np.argsort(grid, axis=None), grid.shape))


def find_varying_axes(per_device: np.ndarray, mesh: AbstractMesh) -> MeshAxes:
    """Returns the mesh axes over which ``per_device``, one number for each device, varies."""
    on_mesh = per_device.reshape(mesh.axis_sizes)
    return tuple(name for i, name in enumerate(mesh.axis_names) if np.diff(on_mesh, axis=i).any())


def find_indexing_axes(per_device: np.ndarray, mesh: AbstractMesh) -> MeshAxes | None:
    """Returns the mesh axes whose ``axis_index`` equals ``per_device``, or ``None`` if none do."""
    if not per_device.any():
        return ()
    positions = dict(zip(mesh.axis_names, np.indices(mesh.axis_sizes), strict=True))
    for axes in itertools.permutations(find_varying_axes(per_device, mesh)):
        index = np.ravel_multi_index([positions[a] for a in axes], [mesh.shape[a] for a in axes])
        if axes and np.array_equal(index.ravel(), per_device):
            return axes
    return None


def _parse_device_grid(name: str, proto: Any, rank: int) -> np.ndarray:
    """Returns the id of the device that holds each tile. Subgroups add trailing dimensions."""
    shape = list(proto.tile_assignment_dimensions)
    tiled_rank = len(shape) - len(proto.last_tile_dims) - proto.replicate_on_last_tile_dim
    if tiled_rank != rank:
        raise ValueError(
            f"{name} tiles {tiled_rank} dimensions, but the array has rank {rank}. "
            "Give it one tile count for each."
        )
    iota, order = list(proto.iota_reshape_dims), list(proto.iota_transpose_perm)
    count = math.prod(iota) if iota else len(proto.tile_assignment_devices)
    fits = min([*shape, *iota], default=1) > 0 and count == math.prod(shape) <= 2**24
    if not fits or sorted(order) not in ([], list(range(len(iota)))):
        raise ValueError(
            f"{name} has tiles {shape}, which its devices do not fill. List one for each tile."
        )
    if iota:
        return np.arange(count).reshape(iota).transpose(order or range(len(iota))).reshape(shape)
    return np.reshape(proto.tile_assignment_devices, shape)

"""XLA's ``OpSharding``, read against a mesh. A device's number is its place in the mesh."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.sharding import AbstractMesh

from flax_xla_ops._core.specs import count_shards
from flax_xla_ops.xla._arguments.protos import parse

_REPLICATED, _MAXIMAL, _TUPLE, _TILED, _MANUAL = range(5)
Axes = tuple[str, ...]


@dataclass(frozen=True)
class Tiling:
    """Which tile of an array each device of a mesh holds."""

    mesh: AbstractMesh
    tiles: tuple[int, ...]
    """How many there are along each dimension."""
    held: np.ndarray
    """``[dimension, device]``."""
    manual: Axes = ()
    """The axes along which the array is per-shard already."""

    def axes(self, dim: int) -> Axes | None:
        """The mesh axes that split ``dim`` in just this way, if any do."""
        return numbering_axes(self.held[dim], self.mesh)

    def axes_in_any_order(self) -> list[Axes] | None:
        """Mesh axes that cut the same tiles, though other devices may hold them."""
        exact = [self.axes(dim) for dim in range(len(self.tiles))]
        if None not in exact:
            return [axes or () for axes in exact]
        names = [name for name, size in self.mesh.shape.items() if size > 1]
        for dims in itertools.product(range(len(self.tiles) + 1), repeat=len(names)):
            found = [
                tuple(name for name, at in zip(names, dims, strict=True) if at == dim)
                for dim in range(len(self.tiles))
            ]
            if tuple(count_shards(self.mesh, axes) for axes in found) == self.tiles:
                return found
        return None


def read_tiling(name: str, value: Any, rank: int, mesh: AbstractMesh) -> Tiling:
    """Reads the argument called ``name``. On one device, every sharding is one tile."""
    proto = parse(name, value, "OpSharding")
    if proto.type == _TUPLE and len(proto.tuple_shardings) == 1:
        proto = proto.tuple_shardings[0]
    if proto.type not in (_REPLICATED, _MAXIMAL, _TILED, _MANUAL):
        raise ValueError(
            f"{name} has type {proto.type}. Pass a replicated, maximal, tiled or manual sharding "
            "of one array."
        )
    devices = max(mesh.size, 1)
    listed = list(proto.tile_assignment_devices)
    if proto.type == _MAXIMAL and devices > 1 and not all(0 <= at < devices for at in listed):
        raise ValueError(f"{name} names device {listed}, but the mesh has {devices}.")
    grid = _grid(name, proto, rank) if proto.type == _TILED else None
    if grid is None or devices == 1:
        manual = mesh.axis_names if proto.type == _MANUAL else ()
        return Tiling(mesh, (1,) * rank, np.zeros((rank, devices), int), manual)
    held = places(name, grid, mesh)
    subgroups = [held[rank + i] for i, kind in enumerate(proto.last_tile_dims) if kind == _MANUAL]
    manual = tuple(axis for group in subgroups for axis in changing_axes(group, mesh))
    return Tiling(mesh, grid.shape[:rank], held[:rank], manual)


def places(name: str, grid: np.ndarray, mesh: AbstractMesh) -> np.ndarray:
    """``[dimension, device]``: where each device stands in a grid of device numbers."""
    if sorted(grid.flat) != list(range(mesh.size)):
        raise ValueError(
            f"{name} lists devices {grid.ravel().tolist()}, but the mesh has {mesh.size}. "
            f"List each of 0 to {mesh.size - 1} once."
        )
    return np.array(np.unravel_index(np.argsort(grid, axis=None), grid.shape))


def changing_axes(numbers: np.ndarray, mesh: AbstractMesh) -> Axes:
    """The mesh axes along which a number for each device changes."""
    laid = numbers.reshape(mesh.axis_sizes)
    return tuple(name for i, name in enumerate(mesh.axis_names) if np.diff(laid, axis=i).any())


def numbering_axes(numbers: np.ndarray, mesh: AbstractMesh) -> Axes | None:
    """The mesh axes whose ``replica_id`` is this number for each device, if any are."""
    if not numbers.any():
        return ()
    where = dict(zip(mesh.axis_names, np.indices(mesh.axis_sizes), strict=True))
    for axes in itertools.permutations(changing_axes(numbers, mesh)):
        ids = np.ravel_multi_index([where[a] for a in axes], [mesh.shape[a] for a in axes])
        if axes and np.array_equal(ids.ravel(), numbers):
            return axes
    return None


def _grid(name: str, proto: Any, rank: int) -> np.ndarray:
    shape = list(proto.tile_assignment_dimensions)
    extra = len(proto.last_tile_dims) + proto.replicate_on_last_tile_dim
    if len(shape) - extra != rank:
        raise ValueError(
            f"{name} tiles {len(shape) - extra} dimensions, but the array has rank {rank}. "
            "Give it one tile count for each."
        )
    iota, order = list(proto.iota_reshape_dims), list(proto.iota_transpose_perm)
    count = math.prod(iota) if iota else len(proto.tile_assignment_devices)
    fits = min([*shape, *iota], default=1) > 0 and count == math.prod(shape) <= 2**24
    if not fits or sorted(order) not in ([], list(range(len(iota)))):
        raise ValueError(f"{name} has tiles {shape}, which its devices do not fill. List one each.")
    if iota:
        return np.arange(count).reshape(iota).transpose(order or range(len(iota))).reshape(shape)
    return np.reshape(proto.tile_assignment_devices, shape)

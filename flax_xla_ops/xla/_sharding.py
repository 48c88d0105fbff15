"""The sharding annotation, and the conversions between full arrays and shards."""

from collections.abc import Collection
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh
from jax.typing import ArrayLike

from flax_xla_ops import spmd
from flax_xla_ops._core.arguments import parse_dims
from flax_xla_ops._core.meshes import resolve_mesh
from flax_xla_ops._core.shapes import ceil_div
from flax_xla_ops._core.specs import axes_per_dim, check_spec, spec_axes, spec_from_axes
from flax_xla_ops._core.types import PyTree, Shape
from flax_xla_ops.spmd._collectives.collectives import all_gather_padded
from flax_xla_ops.spmd._shards.conversions import leaf_to_full
from flax_xla_ops.spmd._shards.shards import is_shards, squeeze_size_one_axes
from flax_xla_ops.xla._arguments import checks as check
from flax_xla_ops.xla._arguments.op_sharding import MeshAxes, Tiling, parse_tiling
from flax_xla_ops.xla._arguments.types import OpSharding, StaticInts
from flax_xla_ops.xla._decorators import xla_op, xla_op_across_devices


@xla_op
def xla_sharding(
    input: ArrayLike | spmd.Shards,
    sharding: OpSharding = "",
    unspecified_dims: StaticInts | None = (),
    name: str | None = None,
) -> PyTree:
    """Shards an array over the current mesh, as ``spmd.shard`` does.

    Args:
        input: An array, or ``Shards``.
        sharding: An ``OpSharding`` proto, its bytes, or a ``PartitionSpec``. The empty proto
            replicates. So does a maximal sharding, since JAX cannot keep an array on a single
            device of a mesh.
        unspecified_dims: The dimensions whose sharding is left to the compiler.
        name: An optional ``jax.named_scope`` for the op.

    Returns:
        The same values, with that sharding. With no mesh, ``input`` itself.

    Raises:
        ValueError: If no assignment of mesh axes to dimensions gives the proto's tiles.

    Examples:
        >>> with jax.set_mesh(spmd.make_mesh(d=4)):
        ...     xla_sharding(jnp.ones((8, 3)), jax.P("d")).addressable_shards[0].data.shape
        (2, 3)
    """
    x = check.array("input", input)
    mesh = resolve_mesh(x)
    unspecified = _check_unspecified_dims(unspecified_dims, x.ndim)
    if isinstance(sharding, jax.P):
        check_spec("sharding", sharding, x.shape, mesh)
        entries = [*sharding, *[None] * (x.ndim - len(sharding))]
    else:
        tiling = parse_tiling("sharding", sharding, x.ndim, mesh)
        if tiling.manual_axes and set(tiling.tiles) <= {1}:
            return x
        if (dim_axes := tiling.find_axes_up_to_device_order()) is None:
            raise ValueError(
                f"sharding has tiles {tiling.tiles}, which the axes of the mesh {dict(mesh.shape)} "
                "cannot form. Use a mesh with an axis of each of those sizes."
            )
        entries = list(spec_from_axes(dim_axes))
    entries = [jax.P.UNCONSTRAINED if d in unspecified else e for d, e in enumerate(entries)]
    return spmd.shard(x, jax.P(*entries))


@xla_op_across_devices
def xla_spmd_full_to_shard_shape(
    input: ArrayLike | spmd.Shards,
    manual_sharding: OpSharding,
    dim: int = -1,
    unspecified_dims: StaticInts | None = (),
    name: str | None = None,
) -> PyTree:
    """Converts a full array to each device's shard of it, to start manual partitioning.

    Args:
        input: An array, or ``Shards`` of which another dimension has been converted.
        manual_sharding: An ``OpSharding`` proto, its bytes, or a ``PartitionSpec``.
        dim: The one dimension to convert. If it is negative, all are converted.
        unspecified_dims: The dimensions whose sharding is left to the compiler.
        name: An optional ``jax.named_scope`` for the op.

    Returns:
        ``Shards``, in which each tiled dimension has size ``ceil(size / tiles)`` and is padded with
        zeros. With no mesh, ``input`` itself.

    Examples:
        >>> with jax.set_mesh(spmd.make_mesh(a=2, b=4)):
        ...     xla_spmd_full_to_shard_shape(jnp.ones((5, 7)), jax.P("a", "b")).shape
        (3, 2)
    """
    x, mesh = _check_input(input)
    dims = _dims_to_convert(dim, x.ndim)
    unspecified = _check_unspecified_dims(unspecified_dims, x.ndim)
    dim_axes, tiling = _parse_manual_sharding(manual_sharding, x.shape, mesh)
    if mesh.empty:
        return x
    if any(dim_axes[d] is None for d in dims):
        return _slice_tiles(x, _restrict_tiling(tiling, dims))
    spec = _make_spec(dim_axes, dims)
    is_partly_manual = dim >= 0 or unspecified
    axis_names = spec_axes(spec) if is_partly_manual else None
    return spmd.full_to_shard(x, spec, pad="zeros", axis_names=axis_names)


@xla_op_across_devices
def xla_spmd_shard_to_full_shape(
    input: ArrayLike | spmd.Shards,
    manual_sharding: OpSharding,
    full_shape: StaticInts,
    dim: int = -1,
    unspecified_dims: StaticInts | None = (),
    name: str | None = None,
) -> PyTree:
    """Converts shards back to a full array, as the inverse of ``xla_spmd_full_to_shard_shape``.

    Args:
        input: ``Shards``, or an array if there is no mesh.
        manual_sharding: An ``OpSharding`` proto, its bytes, or a ``PartitionSpec``.
        full_shape: The result's shape. Padding beyond it is dropped.
        dim: The one dimension to convert. If it is negative, all are converted.
        unspecified_dims: Dimensions of ``input``. They are checked, but have no effect.
        name: An optional ``jax.named_scope`` for the op.

    Returns:
        The full array, or ``Shards`` if other dimensions are still partitioned manually.

    Examples:
        >>> with jax.set_mesh(spmd.make_mesh(d=4)):
        ...     shards = xla_spmd_full_to_shard_shape(jnp.arange(5), jax.P("d"))
        ...     print(xla_spmd_shard_to_full_shape(2 * shards, jax.P("d"), [5]))
        [0 2 4 6 8]
    """
    x, mesh = _check_input(input)
    dims = _dims_to_convert(dim, x.ndim)
    _check_unspecified_dims(unspecified_dims, x.ndim)
    shape = check.constant("full_shape", full_shape, [x.ndim], minimum=0)
    dim_axes, tiling = _parse_manual_sharding(manual_sharding, x.shape, mesh)
    if any(dim_axes[d] is None for d in dims):
        return _gather_tiles(x, _restrict_tiling(tiling, dims), shape)
    other_axes = [axis for d, axes in enumerate(dim_axes) if d not in dims for axis in axes or ()]
    if is_shards(x) and not isinstance(manual_sharding, jax.P):
        x = squeeze_size_one_axes(x)  # a proto cannot name a mesh axis of size 1
    spec = _make_spec(dim_axes, dims)
    return leaf_to_full(x, spec, shape, keep=(*other_axes, *tiling.manual_axes))


def _check_input(value: PyTree) -> tuple[PyTree, AbstractMesh]:
    """Returns ``value`` as an array or ``Shards``, and its mesh."""
    if is_shards(value):
        return value, value.context.mesh
    x = check.array("input", value)
    return x, resolve_mesh(x)


def _check_unspecified_dims(value: StaticInts | None, rank: int) -> tuple[int, ...]:
    return parse_dims("unspecified_dims", check.optional_ints("unspecified_dims", value), rank)


def _dims_to_convert(dim: int, rank: int) -> Collection[int]:
    if check.constant("dim", dim, []) < 0:
        return range(rank)
    return [check.dimension("dim", dim, rank)]


def _parse_manual_sharding(
    sharding: OpSharding, shape: Shape, mesh: AbstractMesh
) -> tuple[list[MeshAxes | None], Tiling]:
    """Returns the mesh axes that shard each dimension, and the tiling.

    A dimension has ``None`` if its tiles do not follow the mesh's axes. A ``PartitionSpec`` always
    does, and comes with the replicated tiling.
    """
    rank = len(shape)
    if isinstance(sharding, jax.P):
        replicated = parse_tiling("manual_sharding", b"", rank, mesh)
        check_spec("manual_sharding", sharding, shape, mesh)
        return [*axes_per_dim(sharding, rank)], replicated
    tiling = parse_tiling("manual_sharding", sharding, rank, mesh)
    return [tiling.find_axes(dim) for dim in range(rank)], tiling


def _make_spec(dim_axes: list[MeshAxes | None], dims: Collection[int]) -> jax.P:
    """Returns a spec that shards only ``dims``."""
    return spec_from_axes(
        [axes if axes and dim in dims else () for dim, axes in enumerate(dim_axes)]
    )


# Tiles that do not follow the mesh's axes, and so have no PartitionSpec


def _restrict_tiling(tiling: Tiling, dims: Collection[int]) -> Tiling:
    """Returns ``tiling`` with one tile along every dimension but ``dims``."""
    is_tiled = np.isin(range(len(tiling.tiles)), list(dims))
    tiles = tuple(np.where(is_tiled, tiling.tiles, 1).tolist())
    return replace(tiling, tiles=tiles, coordinates=tiling.coordinates * is_tiled[:, None])


def _slice_tiles(x: jax.Array | spmd.Shards, tiling: Tiling) -> spmd.Shards:
    """Has each device slice its own tile from the full array."""
    tile_shape = tuple(map(ceil_div, x.shape, tiling.tiles))

    def slice_tile(full: jax.Array) -> jax.Array:
        sizes = zip(full.shape, tiling.tiles, strict=True)
        padded = jnp.pad(full, [(0, -size % tiles) for size, tiles in sizes])
        starts = jnp.asarray(tiling.coordinates.T * tile_shape)[spmd.replica_id()]
        return lax.dynamic_slice(padded, starts, tile_shape)

    return spmd.per_shard(slice_tile, axis_names=tiling.mesh.axis_names)(x)


def _gather_tiles(x: jax.Array | spmd.Shards, tiling: Tiling, full_shape: Shape) -> jax.Array:
    """Gathers every device's tile, and assembles them into the full array."""
    if tuple(map(ceil_div, full_shape, tiling.tiles)) != x.shape:
        raise ValueError(
            f"full_shape is {full_shape}, but tiles {tiling.tiles} would not split that into the "
            f"shards' shape, {x.shape}."
        )
    device_grid = np.zeros(tiling.tiles, int)
    device_grid[tuple(tiling.coordinates)] = np.arange(tiling.mesh.size)

    def assemble(tile: jax.Array) -> jax.Array:
        tiles = all_gather_padded(tile[None], tiling.mesh.axis_names, 0)[device_grid]
        # From [grid_0, grid_1, ..., tile_0, tile_1, ...] to [grid_0, tile_0, grid_1, tile_1, ...].
        interleaved = tiles.transpose([d + offset for d in range(x.ndim) for offset in (0, x.ndim)])
        padded = interleaved.reshape(np.multiply(tiling.tiles, x.shape))
        return padded[tuple(slice(0, size) for size in full_shape)]

    full = spmd.per_shard(assemble, axis_names=tiling.mesh.axis_names)(x)
    return spmd.shard_to_full(full, jax.P())

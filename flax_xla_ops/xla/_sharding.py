"""The sharding annotation, and the conversions between whole arrays and shards."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh

from flax_xla_ops import spmd
from flax_xla_ops._core.arguments import parse_dims
from flax_xla_ops._core.meshes import resolve_mesh
from flax_xla_ops._core.shapes import ceil_div
from flax_xla_ops._core.specs import axes_per_dim, check_spec, spec_axes, spec_from_axes
from flax_xla_ops.spmd._collectives.collectives import all_gather_padded
from flax_xla_ops.spmd._shards.conversions import leaf_to_full
from flax_xla_ops.spmd._shards.shards import is_shards, squeeze_size_one_axes
from flax_xla_ops.xla._arguments import checks as check
from flax_xla_ops.xla._arguments.op_sharding import Axes, Tiling, read_tiling
from flax_xla_ops.xla._decorators import xla_op, xla_op_across_devices


@xla_op
def xla_sharding(
    input: Any, sharding: Any = "", unspecified_dims: Any = (), name: str | None = None
) -> Any:
    """The same values, laid out as an ``OpSharding`` or a ``PartitionSpec`` says.

    ``unspecified_dims`` are left to the compiler. A maximal sharding replicates the array, since
    JAX cannot keep one on a single device of a mesh.
    """
    x = check.array("input", input)
    mesh, left = resolve_mesh(x), _dims("unspecified_dims", unspecified_dims, x.ndim)
    if isinstance(sharding, jax.P):
        check_spec("sharding", sharding, x.shape, mesh)
        entries = [*sharding, *[None] * (x.ndim - len(sharding))]
    else:
        tiling = read_tiling("sharding", sharding, x.ndim, mesh)
        if tiling.manual and set(tiling.tiles) <= {1}:
            return x
        if (dimensions := tiling.axes_in_any_order()) is None:
            raise ValueError(
                f"sharding has tiles {tiling.tiles}, which the axes of the mesh "
                f"{dict(mesh.shape)} cannot cut. Use a mesh with an axis of each of those sizes."
            )
        entries = list(spec_from_axes(dimensions))
    free = (jax.P.UNCONSTRAINED if dim in left else entry for dim, entry in enumerate(entries))
    return spmd.shard(x, jax.P(*free))


@xla_op_across_devices
def xla_spmd_full_to_shard_shape(
    input: Any,
    manual_sharding: Any,
    dim: int = -1,
    unspecified_dims: Any = (),
    name: str | None = None,
) -> Any:
    """From a whole array to each device's part of it, as ``Shards``, padded with zeros.

    Args:
        input: An array, or ``Shards`` of which another dimension was converted.
        manual_sharding: An ``OpSharding`` or a ``PartitionSpec``.
        dim: If not negative, only this dimension is converted.
        unspecified_dims: Dimensions whose layout is left to the compiler.
        name: A ``jax.named_scope``.

    Examples:
        >>> with jax.set_mesh(spmd.make_mesh(a=2, b=4)):
        ...     xla_spmd_full_to_shard_shape(jnp.ones((5, 7)), jax.P("a", "b")).shape
        (3, 2)
    """
    x, mesh = _operand(input)
    dims, left = _converted(dim, x.ndim), _dims("unspecified_dims", unspecified_dims, x.ndim)
    dimensions, tiling = _read(manual_sharding, x, mesh)
    if mesh.empty:
        return x
    if any(dimensions[d] is None for d in dims):
        return _cut_by_table(x, tiling, dims)
    spec = _spec(dimensions, dims)
    partly = dim >= 0 or left
    return spmd.full_to_shard(x, spec, pad="zeros", axis_names=spec_axes(spec) if partly else None)


@xla_op_across_devices
def xla_spmd_shard_to_full_shape(
    input: Any,
    manual_sharding: Any,
    full_shape: Any,
    dim: int = -1,
    unspecified_dims: Any = (),
    name: str | None = None,
) -> Any:
    """The inverse of ``xla_spmd_full_to_shard_shape``. It drops the padding."""
    x, mesh = _operand(input)
    dims = _converted(dim, x.ndim)
    _dims("unspecified_dims", unspecified_dims, x.ndim)
    shape = check.constant("full_shape", full_shape, [x.ndim], least=0)
    dimensions, tiling = _read(manual_sharding, x, mesh)
    if any(dimensions[d] is None for d in dims):
        return _join_by_table(x, tiling, dims, shape)
    others = [axis for d, axes in enumerate(dimensions) if d not in dims for axis in axes or ()]
    if is_shards(x) and not isinstance(manual_sharding, jax.P):  # a proto cannot name these
        x = squeeze_size_one_axes(x)
    return leaf_to_full(x, _spec(dimensions, dims), shape, keep=(*others, *tiling.manual))


def _operand(value: Any) -> tuple[Any, AbstractMesh]:
    if is_shards(value):
        return value, value.context.mesh
    x = check.array("input", value)
    return x, resolve_mesh(x)


def _dims(name: str, value: Any, rank: int) -> tuple[int, ...]:
    return parse_dims(name, check.constant(name, () if value is None else value, [None]), rank)


def _converted(dim: Any, rank: int) -> Collection[int]:
    return (
        range(rank) if check.constant("dim", dim, []) < 0 else [check.dimension("dim", dim, rank)]
    )


def _read(sharding: Any, x: Any, mesh: AbstractMesh) -> tuple[list[Axes | None], Tiling]:
    """The mesh axes that split each dimension, or ``None`` where only the tiling tells."""
    is_spec = isinstance(sharding, jax.P)
    tiling = read_tiling("manual_sharding", b"" if is_spec else sharding, x.ndim, mesh)
    if not is_spec:
        return [tiling.axes(dim) for dim in range(x.ndim)], tiling
    check_spec("manual_sharding", sharding, x.shape, mesh)
    return [*axes_per_dim(sharding, x.ndim)], tiling


def _spec(dimensions: list[Axes | None], dims: Collection[int]) -> jax.P:
    return spec_from_axes(
        [axes if axes and dim in dims else () for dim, axes in enumerate(dimensions)]
    )


def _only(tiling: Tiling, dims: Collection[int]) -> Tiling:
    converted = np.isin(range(len(tiling.tiles)), list(dims))
    tiles = tuple(np.where(converted, tiling.tiles, 1).tolist())
    return replace(tiling, tiles=tiles, held=tiling.held * converted[:, None])


def _cut_by_table(x: Any, tiling: Tiling, dims: Collection[int]) -> spmd.Shards:
    """For tiles that do not follow the mesh's axes: each device picks its own from the whole."""
    tiling = _only(tiling, dims)
    local = tuple(map(ceil_div, x.shape, tiling.tiles))

    def pick(whole: jax.Array) -> jax.Array:
        sizes = zip(whole.shape, tiling.tiles, strict=True)
        padded = jnp.pad(whole, [(0, -size % tiles) for size, tiles in sizes])
        return lax.dynamic_slice(
            padded, jnp.asarray(tiling.held.T * local)[spmd.replica_id()], local
        )

    return spmd.per_shard(pick, axis_names=tiling.mesh.axis_names)(x)


def _join_by_table(x: Any, tiling: Tiling, dims: Collection[int], shape: Any) -> jax.Array:
    tiling = _only(tiling, dims)
    if tuple(map(ceil_div, shape, tiling.tiles)) != x.shape:
        raise ValueError(
            f"full_shape is {shape}, but tiles {tiling.tiles} would not cut that into the shards' "
            f"shape, {x.shape}."
        )
    holders = np.zeros(tiling.tiles, int)
    holders[tuple(tiling.held)] = np.arange(tiling.mesh.size)

    def join(part: jax.Array) -> jax.Array:
        grid = all_gather_padded(part[None], tiling.mesh.axis_names, 0)[holders]
        paired = grid.transpose([side + d for d in range(x.ndim) for side in (0, x.ndim)])
        whole = paired.reshape(np.multiply(tiling.tiles, x.shape))
        return whole[tuple(map(partial(slice, 0), shape))]

    return spmd.shard_to_full(spmd.per_shard(join, axis_names=tiling.mesh.axis_names)(x), jax.P())

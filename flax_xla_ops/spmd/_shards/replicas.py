"""Which device this is, and which of its rows are real."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from flax_xla_ops._core.manual_axes import (
    axis_index,
    axis_size,
    is_bound,
    resolve_bound_axes,
    taken_axes,
    to_axis_tuple,
)
from flax_xla_ops._core.types import AxisNames
from flax_xla_ops.spmd._shards.context import ShardedDim, get_shard_context
from flax_xla_ops.spmd._shards.per_shard import per_shard


def replica_id(axis_name: AxisNames | None = None) -> Any:
    """This device's position along mesh axes, the first foremost, as an int32 scalar.

    The default is all axes, or all that are manual here. Outside per-shard code the result is
    ``Shards`` under a mesh, and 0 with none.

    Examples:
        >>> with jax.set_mesh(spmd.make_mesh(data=2, model=2)):
        ...     ids = spmd.replica_id().reshape(1, 1)
        ...     print(spmd.shard_to_full(ids, jax.P("data", "model")))
        [[0 1]
         [2 3]]
    """
    mesh = jax.sharding.get_abstract_mesh()
    names = taken_axes(mesh) if axis_name is None else to_axis_tuple(axis_name)
    if not mesh.empty and not taken_axes(mesh) and not any(map(is_bound, names)):
        return per_shard(replica_id)(axis_name)
    return axis_index(resolve_bound_axes(names if axis_name is None else axis_name))


def slice_local_shard(x: jax.Array, axes: tuple[Any, ...], dim: int) -> jax.Array:
    """This device's even share of a dimension that every device holds whole."""
    size = x.shape[dim] // axis_size(axes)
    return lax.dynamic_slice_in_dim(x, axis_index(axes) * size, size, dim)


def valid_mask(axis_name: AxisNames) -> jax.Array:
    """In per-shard code, marks which local rows are real, and not padding.

    Returns:
        Booleans, one for each local row of the dimension that ``axis_name`` splits.

    Examples:
        >>> with jax.set_mesh(spmd.make_mesh(data=4)):
        ...     xs = spmd.full_to_shard(jnp.arange(5), jax.P("data"), pad="edge")
        ...     total = spmd.per_shard(lambda x: x.sum(where=spmd.valid_mask("data")))(xs)
        ...     print(spmd.shard_to_full(spmd.all_reduce(total, "data"), jax.P()))
        10
    """
    resolve_bound_axes(axis_name)
    context = get_shard_context()
    sharded_dims = context.sharded_dims_over(to_axis_tuple(axis_name)) if context else []
    if context is None or not sharded_dims:
        raise ValueError(
            f"axis_name is {axis_name!r}, but no input here is known to be split along it. Call "
            "valid_mask inside per_shard, on Shards from full_to_shard(x, spec, pad=...)."
        )
    padded = [sharded_dim for sharded_dim in sharded_dims if sharded_dim.padding]
    if len({(sharded_dim.axes, sharded_dim.full) for sharded_dim in padded}) > 1:
        raise ValueError(
            f"axis_name is {axis_name!r}, along which inputs of {[sharded_dim.full for sharded_dim in padded]} "
            "rows were padded. Call valid_mask in a per_shard that takes only one of them."
        )
    context.flags.has_masked = True
    return make_padding_mask((padded or sharded_dims)[0])


def make_padding_mask(sharded_dim: ShardedDim) -> jax.Array:
    first = axis_index(resolve_bound_axes(sharded_dim.axes)) * sharded_dim.local
    return first + jnp.arange(sharded_dim.local, dtype="int32") < sharded_dim.full


def find_padded_dim(axes: tuple[Any, ...], shape: tuple[int, ...], dim: int) -> ShardedDim | None:
    """The padded split that ``dim`` of a local array comes from, if any does."""
    context = get_shard_context()
    if not (sharded_dims := context and context.origins(axes, shape, dim)):
        return None
    if len(sizes := {sharded_dim.full for sharded_dim in sharded_dims}) > 1:
        raise ValueError(
            f"Arrays of {sorted(sizes)} rows were both cut to {shape[dim]} along {axes}, so it "
            "cannot be told which rows are padding. Pad them to one size before full_to_shard."
        )
    return sharded_dims[0] if sharded_dims[0].padding else None

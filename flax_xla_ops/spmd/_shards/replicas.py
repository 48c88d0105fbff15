"""Locates this device's shard in the full array, and tells its real rows from padding."""

import jax
import jax.numpy as jnp
from jax import lax

from flax_xla_ops._core.manual_axes import (
    axis_index,
    axis_size,
    bound_mesh_axes,
    is_bound,
    resolve_bound_axes,
    to_axis_tuple,
)
from flax_xla_ops._core.types import AxisNames, BoundAxes, PyTree, Shape
from flax_xla_ops.spmd._shards.context import ShardedDim, get_shard_context
from flax_xla_ops.spmd._shards.per_shard import per_shard


def replica_id(axis_name: AxisNames | None = None) -> PyTree:
    """Returns this device's position along mesh axes.

    Args:
        axis_name: One mesh axis, or several, of which the first is the most significant. The
            default is all axes, or in per-shard code all that are manual.

    Returns:
        An int32 scalar. Outside per-shard code it is ``Shards`` under a mesh, and 0 with no mesh.

    Examples:
        >>> with jax.set_mesh(spmd.make_mesh(data=2, model=2)):
        ...     ids = spmd.replica_id().reshape(1, 1)
        ...     print(spmd.shard_to_full(ids, jax.P("data", "model")))
        [[0 1]
         [2 3]]
    """
    mesh = jax.sharding.get_abstract_mesh()
    names = bound_mesh_axes(mesh) if axis_name is None else to_axis_tuple(axis_name)
    if not mesh.empty and not bound_mesh_axes(mesh) and not any(map(is_bound, names)):
        return per_shard(replica_id)(axis_name)
    return axis_index(resolve_bound_axes(names if axis_name is None else axis_name))


def slice_local_shard(x: jax.Array, axes: BoundAxes, dim: int) -> jax.Array:
    """Returns this device's shard of the replicated ``x``, whose ``dim`` must split evenly."""
    size = x.shape[dim] // axis_size(axes)
    return lax.dynamic_slice_in_dim(x, axis_index(axes) * size, size, dim)


def valid_mask(axis_name: AxisNames) -> jax.Array:
    """Returns which local rows are real and which are padding. Call it in per-shard code.

    Args:
        axis_name: The mesh axes that split the padded dimension.

    Returns:
        One boolean for each local row of that dimension, which is false for padding.

    Raises:
        ValueError: If no input is split over ``axis_name``, or inputs of several sizes are padded.

    Examples:
        >>> with jax.set_mesh(spmd.make_mesh(data=4)):
        ...     xs = spmd.full_to_shard(jnp.arange(5), jax.P("data"), pad="edge")
        ...     total = spmd.per_shard(lambda x: x.sum(where=spmd.valid_mask("data")))(xs)
        ...     print(spmd.shard_to_full(spmd.all_reduce(total, "data"), jax.P()))
        10
    """
    resolve_bound_axes(axis_name)  # Raises for an axis that is unknown or not manual.
    context = get_shard_context()
    sharded_dims = context.sharded_dims_over(to_axis_tuple(axis_name)) if context else []
    if context is None or not sharded_dims:
        raise ValueError(
            f"axis_name is {axis_name!r}, but no input here is known to be split along it. Call "
            "valid_mask inside per_shard, on Shards from full_to_shard(x, spec, pad=...)."
        )
    padded = [d for d in sharded_dims if d.padding]
    if len({(d.axes, d.full) for d in padded}) > 1:
        raise ValueError(
            f"axis_name is {axis_name!r}, along which inputs of {[d.full for d in padded]} "
            "rows were padded. Call valid_mask in a per_shard that takes only one of them."
        )
    context.flags.has_masked = True
    return make_padding_mask((padded or sharded_dims)[0])


def make_padding_mask(sharded_dim: ShardedDim) -> jax.Array:
    """Returns a boolean for each local row of ``sharded_dim``, which is false for padding."""
    start = axis_index(resolve_bound_axes(sharded_dim.axes)) * sharded_dim.local
    return start + jnp.arange(sharded_dim.local, dtype="int32") < sharded_dim.full


def find_padded_dim(axes: BoundAxes, shape: Shape, dim: int) -> ShardedDim | None:
    """Returns the padded dimension that ``dim`` of a local array comes from, if there is one."""
    context = get_shard_context()
    if not (origins := context and context.find_origins(axes, shape, dim)):
        return None
    if len(sizes := {origin.full for origin in origins}) > 1:
        raise ValueError(
            f"Arrays of {sorted(sizes)} rows both have shards of {shape[dim]} along {axes}, so it "
            "is ambiguous which rows are padding. Pad them to one size before full_to_shard."
        )
    return origins[0] if origins[0].padding else None

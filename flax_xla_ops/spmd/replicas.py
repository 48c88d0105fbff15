"""Which device this is, and which of its rows are real."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from flax_xla_ops._core.region import (
    AxisNames,
    Cut,
    as_names,
    bound_axes,
    current_region,
    is_bound,
    ways,
)
from flax_xla_ops.spmd.manual import taken_axes
from flax_xla_ops.spmd.mapping import per_shard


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
    names = taken_axes(mesh) if axis_name is None else as_names(axis_name)
    if not mesh.empty and not taken_axes(mesh) and not any(map(is_bound, names)):
        return per_shard(replica_id)(axis_name)
    return position(bound_axes(names if axis_name is None else axis_name))


def position(axes: tuple[Any, ...]) -> jax.Array:
    """``replica_id`` along bound ``axes``, of which there may be none."""
    return lax.axis_index(axes) if axes else jnp.int32(0)


def own_part(x: jax.Array, axes: tuple[Any, ...], dim: int) -> jax.Array:
    """This device's even share of a dimension that every device holds whole."""
    size = x.shape[dim] // ways(axes)
    return lax.dynamic_slice_in_dim(x, position(axes) * size, size, dim)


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
    bound_axes(axis_name)
    region = current_region()
    cuts = region.cuts_over(as_names(axis_name)) if region else []
    if region is None or not cuts:
        raise ValueError(
            f"axis_name is {axis_name!r}, but no input here is known to be split along it. Call "
            "valid_mask inside per_shard, on Shards from full_to_shard(x, spec, pad=...)."
        )
    padded = [cut for cut in cuts if cut.padding]
    if len({(cut.axes, cut.full) for cut in padded}) > 1:
        raise ValueError(
            f"axis_name is {axis_name!r}, along which inputs of {[cut.full for cut in padded]} "
            "rows were padded. Call valid_mask in a per_shard that takes only one of them."
        )
    region.notes.has_masked = True
    return real_rows((padded or cuts)[0])


def real_rows(cut: Cut) -> jax.Array:
    first = position(bound_axes(cut.axes)) * cut.local
    return first + jnp.arange(cut.local, dtype="int32") < cut.full


def padded_cut(axes: tuple[Any, ...], shape: tuple[int, ...], dim: int) -> Cut | None:
    """The padded split that ``dim`` of a local array comes from, if any does."""
    region = current_region()
    if not (cuts := region and region.origins(axes, shape, dim)):
        return None
    if len(sizes := {cut.full for cut in cuts}) > 1:
        raise ValueError(
            f"Arrays of {sorted(sizes)} rows were both cut to {shape[dim]} along {axes}, so it "
            "cannot be told which rows are padding. Pad them to one size before full_to_shard."
        )
    return cuts[0] if cuts[0].padding else None

"""``full_to_shard`` and ``shard_to_full``."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flax_xla_ops._core.manual_axes import free_axes, to_axis_tuple, varying_axes
from flax_xla_ops._core.meshes import colocate, put_on_mesh, resolve_mesh
from flax_xla_ops._core.shapes import ceil_div
from flax_xla_ops._core.specs import (
    axes_per_dim,
    broadcast_specs,
    check_mesh_axes,
    check_spec,
    count_shards,
    filter_spec,
    spec_axes,
    spec_from_axes,
)
from flax_xla_ops.spmd._shards.context import ShardContext, ShardedDim
from flax_xla_ops.spmd._shards.shard_map import reshard_explicit, safe_shard_map
from flax_xla_ops.spmd._shards.shards import (
    Shards,
    find_common_context,
    is_shards,
    stack_locally,
    stacked_spec,
)

Pad = Literal["zeros", "edge"] | None


def full_to_shard(
    x: Any, spec: Any, *, pad: Pad = None, axis_names: Collection[str] | None = None
) -> Any:
    """From whole arrays to each device's part of them, as ``Shards``.

    No data moves if an array already lies as ``spec`` says. Its gradient is ``shard_to_full``.
    With no mesh it returns ``x``, or with ``pad`` one shard that holds all of it.

    Args:
        x: An array, or a pytree of arrays.
        spec: For each leading dimension, the mesh axes that split it. For a pytree, one spec for
            all or a prefix of specs.
        pad: Rounds an uneven split up, with ``"zeros"`` or with copies of the ``"edge"`` row.
        axis_names: The mesh axes that become manual. XLA goes on partitioning over the rest. The
            default is all of them, or the spec's own if it holds ``P.UNCONSTRAINED``.

    Raises:
        ValueError: If a split is uneven and ``pad`` is not given.

    Examples:
        >>> with jax.set_mesh(spmd.make_mesh(data=4)):
        ...     spmd.full_to_shard(jnp.ones((17, 2)), jax.P("data"), pad="zeros").shape
        (5, 2)
    """
    if pad not in (None, "zeros", "edge"):
        raise ValueError(f"pad is {pad!r}. Pass 'zeros', 'edge' or None.")
    leaves, structure = jax.tree.flatten(x, is_shards)
    mesh = resolve_mesh(*jax.tree.leaves(leaves))
    if not mesh.empty:
        leaves = colocate([x if is_shards(x) else jnp.asarray(x) for x in leaves])
    specs = broadcast_specs("spec", spec, x, is_shards)
    sharded_dim = partial(_to_shards, mesh=mesh, pad=pad, axis_names=axis_names)
    return jax.tree.unflatten(structure, map(sharded_dim, leaves, specs))


def shard_to_full(x: Any, spec: Any, full_shape: Any = None) -> Any:
    """From ``Shards`` to the whole arrays that they make up, without any padding.

    No data moves. Its gradient is ``full_to_shard``. With no mesh it returns ``x``.

    Args:
        x: ``Shards``, or a pytree of them. A plain array is the same on every device.
        spec: For each leading dimension, the mesh axes along which the parts are joined.
        full_shape: The result's shape, or a pytree of shapes like ``x``. It is needed only after a
            padded split, if the padded dimension has changed its size.

    Raises:
        ValueError: If the local arrays may still differ along an axis that ``spec`` leaves out.

    Examples:
        >>> with jax.set_mesh(spmd.make_mesh(data=4)):
        ...     parts = spmd.full_to_shard(jnp.arange(6), jax.P("data"), pad="zeros")
        ...     print(spmd.shard_to_full(parts + 10 * spmd.replica_id(), jax.P("data")))
        [ 0  1 12 13 24 25]
    """
    structure: Any
    leaves, structure = jax.tree.flatten(x, is_shards)
    shapes = [None] * len(leaves) if full_shape is None else structure.flatten_up_to(full_shape)
    return jax.tree.unflatten(
        structure, map(leaf_to_full, leaves, broadcast_specs("spec", spec, x, is_shards), shapes)
    )


def _to_shards(x: Any, spec: jax.P, mesh: Any, pad: Pad, axis_names: Collection[str] | None) -> Any:
    check_spec("spec", spec, np.shape(x), mesh)
    before = find_common_context([x]) if is_shards(x) else ShardContext(mesh, frozenset())
    if mesh.empty and (pad is None or is_shards(x)):
        return x
    given = x if is_shards(x) else Shards(put_on_mesh(jnp.asarray(x)), (), before)
    manual = _manual_axes(spec, axis_names, mesh) | before.manual
    _check_not_yet_cut(given, spec)
    if not mesh.empty:
        if not manual:
            return x
        spec = filter_spec(spec, manual)

    sharded_dims = []
    for dim, axes in enumerate(axes_per_dim(spec, given.ndim)):
        ways, size = 1 if mesh.empty else count_shards(mesh, axes), given.shape[dim]
        local = ceil_div(size, ways)
        if local * ways != size and pad is None:
            raise ValueError(
                f"spec is {spec}, which splits dimension {dim} of shape {given.shape} unevenly "
                f"over {ways} devices. Pass pad='zeros' or pad='edge' to round it up."
            )
        if axes:
            sharded_dims.append(ShardedDim(axes, dim, given.ndim, size, local, local * ways - size))
    context = ShardContext(mesh, manual, (*before.sharded_dims, *sharded_dims))
    if mesh.empty:
        return Shards(given.stacked, (), context)
    return _cut(given, spec, tuple(sharded_dims), pad, context)


def _manual_axes(spec: jax.P, axis_names: Collection[str] | None, mesh: Any) -> frozenset[str]:
    if axis_names is None:
        partly = any(entry is jax.P.UNCONSTRAINED for entry in spec)
        return free_axes(mesh).intersection(spec_axes(spec) if partly else mesh.axis_names)
    names = to_axis_tuple(axis_names) if isinstance(axis_names, str) else tuple(axis_names)
    if not mesh.empty:
        check_mesh_axes("axis_names", axis_names, names, mesh)
    return free_axes(mesh).intersection(names)


def _check_not_yet_cut(x: Shards, spec: jax.P) -> None:
    taken = set(x.context.mesh.manual_axes) - varying_axes(x.stacked)
    for axis in spec_axes(spec):
        if axis in x.axes:
            raise ValueError(f"spec is {spec}, but x is already {x}. Pass the whole array.")
        if axis in taken:
            raise ValueError(
                f"spec is {spec}, but this code already runs per shard over {axis!r}, and x is "
                "not split over it. Split x where that per-shard code begins."
            )


@partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _cut(
    x: Shards, spec: jax.P, sharded_dims: Sequence[ShardedDim], pad: Pad, context: ShardContext
) -> Shards:
    whole = x.stacked
    for sharded_dim in sharded_dims:
        if sharded_dim.padding:
            whole = _unsplit(whole, sharded_dim.dim)
            last = lax.slice_in_dim(
                whole, sharded_dim.full - 1, sharded_dim.full, axis=sharded_dim.dim
            )
            filler = last if pad == "edge" else jnp.zeros_like(last)
            whole = jnp.concatenate([whole, *[filler] * sharded_dim.padding], sharded_dim.dim)
    axes = context.ordered({*x.axes, *spec_axes(spec)})
    convert = safe_shard_map(
        partial(_restacked, before=x.axes, after=axes),
        context,
        [jax.P(*spec_from_axes(axes_per_dim(spec, x.ndim)), *x.axes)],
        stacked_spec(x.ndim, axes),
    )
    return Shards(convert(whole), axes, context)


def leaf_to_full(x: Any, spec: jax.P, full_shape: Any = None, keep: Collection[str] = ()) -> Any:
    """``shard_to_full`` for one value. It stays ``Shards`` if it differs along ``keep``."""
    current = jax.sharding.get_abstract_mesh()
    context = find_common_context([x]) if is_shards(x) else ShardContext(current, frozenset())
    check_spec("spec", spec, np.shape(x), context.mesh)
    if not context.mesh.empty:
        spec = filter_spec(spec, free_axes(context.mesh))
    joined = () if context.mesh.empty else spec_axes(spec)
    given = x if is_shards(x) else Shards(x, (), context)
    shape = _whole_shape(given, spec, full_shape)
    if forgotten := [axis for axis in given.axes if axis not in (*joined, *keep)]:
        raise ValueError(
            f"spec is {spec}, but the value still differs along mesh axis "
            f"{' and '.join(map(repr, forgotten))}. Reduce it with spmd.all_reduce, or name the "
            "axis in the spec to join the parts."
        )
    repeated = [axis for axis in joined if axis not in given.axes and context.mesh.shape[axis] > 1]
    if current.empty and repeated:
        raise ValueError(
            f"spec is {spec}, but the value was never split along {repeated}. With no current "
            "mesh, full_to_shard splits only arrays that lie on one. Enter it with jax.set_mesh."
        )
    if not joined:
        return given if given.axes else given.stacked
    whole = _join(given, spec, shape, replace(context, manual=context.manual.union(joined)))
    return whole if whole.axes else whole.stacked


def _whole_shape(x: Shards, spec: jax.P, asked: Any) -> tuple[int, ...]:
    mesh, dimensions = x.context.mesh, axes_per_dim(spec, np.ndim(x.stacked) - len(x.axes))
    local = np.shape(x.stacked)[: len(dimensions)]
    ways = [1 if mesh.empty else count_shards(mesh, axes) for axes in dimensions]
    if asked is not None:
        shape = tuple(np.ravel(asked).tolist())
        if len(shape) != len(local) or tuple(map(ceil_div, shape, ways)) != local:
            raise ValueError(
                f"full_shape is {shape}, but {spec} would not cut that into the shards' shape, "
                f"{local}."
            )
        return shape

    sizes = []
    for dim, axes in enumerate(dimensions):
        sharded_dims = x.context.origins(axes, local, dim)
        found = None if sharded_dims is None else {sharded_dim.full for sharded_dim in sharded_dims}
        if found is not None and len(found) != 1:
            raise ValueError(
                f"The split over {axes} was padded, and it cannot be told how much of dimension "
                f"{dim} of shape {local} is padding. Pass full_shape."
            )
        sizes.append(found.pop() if found else local[dim] * ways[dim])
    return tuple(sizes)


@partial(jax.jit, static_argnums=(1, 2, 3))
def _join(x: Shards, spec: jax.P, shape: tuple[int, ...], context: ShardContext) -> Shards:
    joined = spec_axes(spec)
    axes = tuple(axis for axis in x.axes if axis not in joined)
    convert = safe_shard_map(
        partial(_restacked, before=x.axes, after=axes),
        context,
        [stacked_spec(x.ndim, x.axes)],
        jax.P(*spec_from_axes(axes_per_dim(spec, x.ndim)), *axes),
    )
    whole = convert(x.stacked)
    for dim, size in enumerate(shape):
        if whole.shape[dim] != size:
            whole = lax.slice_in_dim(_unsplit(whole, dim), 0, size, axis=dim)
    left = ShardContext(
        context.mesh, context.manual.difference(joined), tuple(context.sharded_dims_over(axes))
    )
    return Shards(whole, axes, left)


def _restacked(x: jax.Array, before: Sequence[str], after: Sequence[str]) -> jax.Array:
    return stack_locally(lax.squeeze(x, range(x.ndim - len(before), x.ndim)), after)


def _unsplit(x: jax.Array, dim: int) -> jax.Array:
    """An Explicit axis cannot split a dimension whose size changes unevenly."""
    now = jax.typeof(x).sharding
    spec = jax.P(*(None if d == dim else entry for d, entry in enumerate(now.spec)))
    return reshard_explicit(x, spec, ShardContext(now.mesh, free_axes(now.mesh)))

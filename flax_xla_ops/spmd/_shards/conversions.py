"""Converts between full arrays and ``Shards``."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh

from flax_xla_ops._core.manual_axes import to_axis_tuple, unbound_mesh_axes, varying_axes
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
from flax_xla_ops._core.types import PyTree, Shape
from flax_xla_ops.spmd._shards.context import ShardContext, ShardedDim
from flax_xla_ops.spmd._shards.shard_map import reshard_explicit, safe_shard_map
from flax_xla_ops.spmd._shards.shards import (
    Shards,
    add_stack_dims,
    find_common_context,
    is_shards,
    stacked_spec,
)

Pad = Literal["zeros", "edge"] | None


def full_to_shard(
    x: PyTree, spec: PyTree, *, pad: Pad = None, axis_names: Collection[str] | None = None
) -> PyTree:
    """Converts full arrays to ``Shards``, which stand for each device's shard of them.

    No data moves if an array is already sharded as ``spec`` says. The gradient is
    ``shard_to_full``.

    Args:
        x: An array, or a pytree of arrays.
        spec: For each leading dimension, the mesh axes that split it. For a pytree, one spec for
            all arrays or a prefix tree of specs.
        pad: How to round an uneven split up: with ``"zeros"``, or with copies of the ``"edge"``
            row.
        axis_names: The mesh axes that become manual. XLA still partitions over the rest. The
            default is all of them, or those in ``spec`` if it holds ``P.UNCONSTRAINED``.

    Returns:
        ``x``, with ``Shards`` in place of each array. With no mesh it is ``x`` itself, or with
        ``pad`` a single shard that holds all of it.

    Raises:
        ValueError: If a split is uneven and ``pad`` is not given.

    Examples:
        >>> with jax.set_mesh(spmd.make_mesh(data=4)):
        ...     spmd.full_to_shard(jnp.ones((17, 2)), jax.P("data"), pad="zeros").shape
        (5, 2)
    """
    if pad not in (None, "zeros", "edge"):
        raise ValueError(f"pad is {pad!r}. Pass 'zeros', 'edge' or None.")
    leaves, treedef = jax.tree.flatten(x, is_shards)
    mesh = resolve_mesh(*jax.tree.leaves(leaves))
    if not mesh.empty:
        leaves = colocate([leaf if is_shards(leaf) else jnp.asarray(leaf) for leaf in leaves])
    specs = broadcast_specs("spec", spec, x, is_shards)
    convert = partial(_leaf_to_shards, mesh=mesh, pad=pad, axis_names=axis_names)
    return jax.tree.unflatten(treedef, map(convert, leaves, specs))


def shard_to_full(x: PyTree, spec: PyTree, full_shape: PyTree = None) -> PyTree:
    """Converts ``Shards`` to the full arrays that they make up, and drops any padding.

    No data moves, except to drop padding. The gradient is ``full_to_shard``.

    Args:
        x: ``Shards``, or a pytree of them. A plain array counts as the same on every device.
        spec: For each leading dimension, the mesh axes over which its shards are concatenated.
            For a pytree, one spec for all arrays or a prefix tree of specs.
        full_shape: The result's shape, or a pytree of shapes like ``x``. It is needed only after a
            padded split, if the padded dimension has changed its size.

    Returns:
        ``x``, with a full array in place of each ``Shards``. With no mesh, plain arrays are
        returned as they are.

    Raises:
        ValueError: If the local arrays may still vary over an axis that ``spec`` leaves out.

    Examples:
        >>> with jax.set_mesh(spmd.make_mesh(data=4)):
        ...     shards = spmd.full_to_shard(jnp.arange(6), jax.P("data"), pad="zeros")
        ...     print(spmd.shard_to_full(shards + 10 * spmd.replica_id(), jax.P("data")))
        [ 0  1 12 13 24 25]
    """
    treedef: Any
    leaves, treedef = jax.tree.flatten(x, is_shards)
    shapes = [None] * len(leaves) if full_shape is None else treedef.flatten_up_to(full_shape)
    specs = broadcast_specs("spec", spec, x, is_shards)
    return jax.tree.unflatten(treedef, map(leaf_to_full, leaves, specs, shapes))


def _leaf_to_shards(
    x: PyTree, spec: jax.P, mesh: AbstractMesh, pad: Pad, axis_names: Collection[str] | None
) -> PyTree:
    """Applies ``full_to_shard`` to one array, or to ``Shards`` that are to be split further."""
    check_spec("spec", spec, np.shape(x), mesh)
    previous = find_common_context([x]) if is_shards(x) else ShardContext(mesh, frozenset())
    if mesh.empty and (pad is None or is_shards(x)):
        return x
    shards = x if is_shards(x) else Shards(put_on_mesh(jnp.asarray(x)), (), previous)
    manual = _resolve_manual_axes(spec, axis_names, mesh) | previous.manual
    _check_can_split(shards, spec)
    if not mesh.empty:
        if not manual:
            return x
        spec = filter_spec(spec, manual)

    sharded_dims = []
    for dim, axes in enumerate(axes_per_dim(spec, shards.ndim)):
        size = shards.shape[dim]
        num_shards = 1 if mesh.empty else count_shards(mesh, axes)
        local = ceil_div(size, num_shards)
        padding = local * num_shards - size
        if padding != 0 and pad is None:
            raise ValueError(
                f"spec is {spec}, which splits dimension {dim} of shape {shards.shape} unevenly "
                f"over {num_shards} devices. Pass pad='zeros' or pad='edge' to round it up."
            )
        if axes:
            sharded_dims.append(ShardedDim(axes, dim, shards.ndim, size, local, padding))
    context = ShardContext(mesh, manual, (*previous.sharded_dims, *sharded_dims))
    if mesh.empty:
        return Shards(shards.stacked, (), context)
    return _pad_and_split(shards, spec, tuple(sharded_dims), pad, context)


def _resolve_manual_axes(
    spec: jax.P, axis_names: Collection[str] | None, mesh: AbstractMesh
) -> frozenset[str]:
    """Returns the mesh axes that ``full_to_shard`` makes manual, and that are not already."""
    if axis_names is None:
        is_partial = any(entry is jax.P.UNCONSTRAINED for entry in spec)
        return unbound_mesh_axes(mesh).intersection(
            spec_axes(spec) if is_partial else mesh.axis_names
        )
    names = to_axis_tuple(axis_names) if isinstance(axis_names, str) else tuple(axis_names)
    if not mesh.empty:
        check_mesh_axes("axis_names", axis_names, names, mesh)
    return unbound_mesh_axes(mesh).intersection(names)


def _check_can_split(x: Shards, spec: jax.P) -> None:
    manual_but_unsplit = set(x.context.mesh.manual_axes) - varying_axes(x.stacked)
    for axis in spec_axes(spec):
        if axis in x.axes:
            raise ValueError(f"spec is {spec}, but x is already {x}. Pass the full array.")
        if axis in manual_but_unsplit:
            raise ValueError(
                f"spec is {spec}, but this code already runs per shard over {axis!r}, and x is "
                "not split over it. Split x where that per-shard code begins."
            )


@partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _pad_and_split(
    x: Shards, spec: jax.P, sharded_dims: Sequence[ShardedDim], pad: Pad, context: ShardContext
) -> Shards:
    full = x.stacked
    for sharded in sharded_dims:
        if sharded.padding:
            full = _unshard_dim(full, sharded.dim)
            last = lax.slice_in_dim(full, sharded.full - 1, sharded.full, axis=sharded.dim)
            filler = last if pad == "edge" else jnp.zeros_like(last)
            full = jnp.concatenate([full, *[filler] * sharded.padding], sharded.dim)
    axes = context.sort_axes({*x.axes, *spec_axes(spec)})
    split = safe_shard_map(
        partial(_restack, old_axes=x.axes, new_axes=axes),
        context,
        [jax.P(*spec_from_axes(axes_per_dim(spec, x.ndim)), *x.axes)],
        stacked_spec(x.ndim, axes),
    )
    return Shards(split(full), axes, context)


def leaf_to_full(
    x: PyTree, spec: jax.P, full_shape: Sequence[int] | None = None, keep: Collection[str] = ()
) -> PyTree:
    """Applies ``shard_to_full`` to one value, which stays ``Shards`` if it varies over ``keep``."""
    current = jax.sharding.get_abstract_mesh()
    context = find_common_context([x]) if is_shards(x) else ShardContext(current, frozenset())
    check_spec("spec", spec, np.shape(x), context.mesh)
    if not context.mesh.empty:
        spec = filter_spec(spec, unbound_mesh_axes(context.mesh))
    joined = () if context.mesh.empty else spec_axes(spec)
    shards = x if is_shards(x) else Shards(x, (), context)
    shape = _resolve_full_shape(shards, spec, full_shape)
    if unreduced := [axis for axis in shards.axes if axis not in (*joined, *keep)]:
        raise ValueError(
            f"spec is {spec}, but the value still varies over mesh axis "
            f"{' and '.join(map(repr, unreduced))}. Reduce it with spmd.all_reduce, or name the "
            "axis in the spec to join the parts."
        )
    tiled = [axis for axis in joined if axis not in shards.axes and context.mesh.shape[axis] > 1]
    if current.empty and tiled:
        raise ValueError(
            f"spec is {spec}, but the value was never split along {tiled}. With no current mesh, "
            "full_to_shard splits only arrays that are already on one. Enter it with jax.set_mesh."
        )
    if joined:
        context = replace(context, manual=context.manual.union(joined))
        shards = _join_and_trim(shards, spec, shape, context)
    return shards if shards.axes else shards.stacked


def _resolve_full_shape(x: Shards, spec: jax.P, full_shape: Sequence[int] | None) -> Shape:
    """Checks ``full_shape`` against the shards, or infers it if it is ``None``."""
    mesh, dim_axes = x.context.mesh, axes_per_dim(spec, np.ndim(x.stacked) - len(x.axes))
    local = np.shape(x.stacked)[: len(dim_axes)]
    num_shards = [1 if mesh.empty else count_shards(mesh, axes) for axes in dim_axes]
    if full_shape is not None:
        shape = tuple(np.ravel(full_shape).tolist())
        if len(shape) != len(local) or tuple(map(ceil_div, shape, num_shards)) != local:
            raise ValueError(
                f"full_shape is {shape}, but {spec} would not split that into shards of shape "
                f"{local}."
            )
        return shape

    sizes = []
    for dim, axes in enumerate(dim_axes):
        origins = x.context.find_origins(axes, local, dim)
        if origins is None:
            sizes.append(local[dim] * num_shards[dim])
        elif len({origin.full for origin in origins}) == 1:
            sizes.append(origins[0].full)
        else:
            raise ValueError(
                f"The split over {axes} was padded, and it is ambiguous how much of dimension "
                f"{dim} of shape {local} is padding. Pass full_shape."
            )
    return tuple(sizes)


@partial(jax.jit, static_argnums=(1, 2, 3))
def _join_and_trim(x: Shards, spec: jax.P, shape: Shape, context: ShardContext) -> Shards:
    joined = spec_axes(spec)
    axes = tuple(axis for axis in x.axes if axis not in joined)
    join = safe_shard_map(
        partial(_restack, old_axes=x.axes, new_axes=axes),
        context,
        [stacked_spec(x.ndim, x.axes)],
        jax.P(*spec_from_axes(axes_per_dim(spec, x.ndim)), *axes),
    )
    full = join(x.stacked)
    for dim, size in enumerate(shape):
        if full.shape[dim] != size:
            full = lax.slice_in_dim(_unshard_dim(full, dim), 0, size, axis=dim)
    remaining = ShardContext(
        context.mesh, context.manual.difference(joined), tuple(context.sharded_dims_over(axes))
    )
    return Shards(full, axes, remaining)


def _restack(x: jax.Array, old_axes: Sequence[str], new_axes: Sequence[str]) -> jax.Array:
    """Replaces the trailing size-1 dimensions for ``old_axes`` with ones for ``new_axes``."""
    return add_stack_dims(lax.squeeze(x, range(x.ndim - len(old_axes), x.ndim)), new_axes)


def _unshard_dim(x: jax.Array, dim: int) -> jax.Array:
    """Replicates ``dim`` over Explicit axes, which cannot split a dimension of uneven size."""
    sharding = jax.typeof(x).sharding
    spec = jax.P(*(None if d == dim else entry for d, entry in enumerate(sharding.spec)))
    return reshard_explicit(x, spec, ShardContext(sharding.mesh, unbound_mesh_axes(sharding.mesh)))

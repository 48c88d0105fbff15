"""``full_to_shard`` and ``shard_to_full``."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flax_xla_ops._core.mesh import device_count, mesh_in_force, varying_axes
from flax_xla_ops._core.region import Cut, Region, as_names, check_known
from flax_xla_ops.ops.windows.axis import ceil_div
from flax_xla_ops.spmd.manual import free_axes, laid_out, manually, movable, together
from flax_xla_ops.spmd.shards import (
    Shards,
    common_region,
    is_shards,
    stack_locally,
    stacked_spec,
)
from flax_xla_ops.spmd.specs import by_dimension, check_spec, only, spec_axes, spec_of, spread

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
    mesh = mesh_in_force(*jax.tree.leaves(leaves))
    if not mesh.empty:
        leaves = together([x if is_shards(x) else jnp.asarray(x) for x in leaves])
    specs = spread("spec", spec, x, is_shards)
    cut = partial(_to_shards, mesh=mesh, pad=pad, axis_names=axis_names)
    return jax.tree.unflatten(structure, map(cut, leaves, specs))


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
        structure, map(to_full, leaves, spread("spec", spec, x, is_shards), shapes)
    )


def _to_shards(x: Any, spec: jax.P, mesh: Any, pad: Pad, axis_names: Collection[str] | None) -> Any:
    check_spec("spec", spec, np.shape(x), mesh)
    before = common_region([x]) if is_shards(x) else Region(mesh, frozenset())
    if mesh.empty and (pad is None or is_shards(x)):
        return x
    given = x if is_shards(x) else Shards(movable(jnp.asarray(x)), (), before)
    manual = _manual_axes(spec, axis_names, mesh) | before.manual
    _check_not_yet_cut(given, spec)
    if not mesh.empty:
        if not manual:
            return x
        spec = only(spec, manual)

    cuts = []
    for dim, axes in enumerate(by_dimension(spec, given.ndim)):
        ways, size = 1 if mesh.empty else device_count(mesh, axes), given.shape[dim]
        local = ceil_div(size, ways)
        if local * ways != size and pad is None:
            raise ValueError(
                f"spec is {spec}, which splits dimension {dim} of shape {given.shape} unevenly "
                f"over {ways} devices. Pass pad='zeros' or pad='edge' to round it up."
            )
        if axes:
            cuts.append(Cut(axes, dim, given.ndim, size, local, local * ways - size))
    region = Region(mesh, manual, (*before.cuts, *cuts))
    if mesh.empty:
        return Shards(given.stacked, (), region)
    return _cut(given, spec, tuple(cuts), pad, region)


def _manual_axes(spec: jax.P, axis_names: Collection[str] | None, mesh: Any) -> frozenset[str]:
    if axis_names is None:
        partly = any(entry is jax.P.UNCONSTRAINED for entry in spec)
        return free_axes(mesh).intersection(spec_axes(spec) if partly else mesh.axis_names)
    names = as_names(axis_names) if isinstance(axis_names, str) else tuple(axis_names)
    if not mesh.empty:
        check_known("axis_names", axis_names, names, mesh)
    return free_axes(mesh).intersection(names)


def _check_not_yet_cut(x: Shards, spec: jax.P) -> None:
    taken = set(x.region.mesh.manual_axes) - varying_axes(x.stacked)
    for axis in spec_axes(spec):
        if axis in x.axes:
            raise ValueError(f"spec is {spec}, but x is already {x}. Pass the whole array.")
        if axis in taken:
            raise ValueError(
                f"spec is {spec}, but this code already runs per shard over {axis!r}, and x is "
                "not split over it. Split x where that per-shard code begins."
            )


@partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _cut(x: Shards, spec: jax.P, cuts: Sequence[Cut], pad: Pad, region: Region) -> Shards:
    whole = x.stacked
    for cut in cuts:
        if cut.padding:
            whole = _unsplit(whole, cut.dim)
            last = lax.slice_in_dim(whole, cut.full - 1, cut.full, axis=cut.dim)
            filler = last if pad == "edge" else jnp.zeros_like(last)
            whole = jnp.concatenate([whole, *[filler] * cut.padding], cut.dim)
    axes = region.ordered({*x.axes, *spec_axes(spec)})
    convert = manually(
        partial(_restacked, before=x.axes, after=axes),
        region,
        [jax.P(*spec_of(by_dimension(spec, x.ndim)), *x.axes)],
        stacked_spec(x.ndim, axes),
    )
    return Shards(convert(whole), axes, region)


def to_full(x: Any, spec: jax.P, full_shape: Any = None, keep: Collection[str] = ()) -> Any:
    """``shard_to_full`` for one value. It stays ``Shards`` if it differs along ``keep``."""
    current = jax.sharding.get_abstract_mesh()
    region = common_region([x]) if is_shards(x) else Region(current, frozenset())
    check_spec("spec", spec, np.shape(x), region.mesh)
    if not region.mesh.empty:
        spec = only(spec, free_axes(region.mesh))
    joined = () if region.mesh.empty else spec_axes(spec)
    given = x if is_shards(x) else Shards(x, (), region)
    shape = _whole_shape(given, spec, full_shape)
    if forgotten := [axis for axis in given.axes if axis not in (*joined, *keep)]:
        raise ValueError(
            f"spec is {spec}, but the value still differs along mesh axis "
            f"{' and '.join(map(repr, forgotten))}. Reduce it with spmd.all_reduce, or name the "
            "axis in the spec to join the parts."
        )
    repeated = [axis for axis in joined if axis not in given.axes and region.mesh.shape[axis] > 1]
    if current.empty and repeated:
        raise ValueError(
            f"spec is {spec}, but the value was never split along {repeated}. With no current "
            "mesh, full_to_shard splits only arrays that lie on one. Enter it with jax.set_mesh."
        )
    if not joined:
        return given if given.axes else given.stacked
    whole = _join(given, spec, shape, replace(region, manual=region.manual.union(joined)))
    return whole if whole.axes else whole.stacked


def _whole_shape(x: Shards, spec: jax.P, asked: Any) -> tuple[int, ...]:
    mesh, dimensions = x.region.mesh, by_dimension(spec, np.ndim(x.stacked) - len(x.axes))
    local = np.shape(x.stacked)[: len(dimensions)]
    ways = [1 if mesh.empty else device_count(mesh, axes) for axes in dimensions]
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
        cuts = x.region.origins(axes, local, dim)
        found = None if cuts is None else {cut.full for cut in cuts}
        if found is not None and len(found) != 1:
            raise ValueError(
                f"The split over {axes} was padded, and it cannot be told how much of dimension "
                f"{dim} of shape {local} is padding. Pass full_shape."
            )
        sizes.append(found.pop() if found else local[dim] * ways[dim])
    return tuple(sizes)


@partial(jax.jit, static_argnums=(1, 2, 3))
def _join(x: Shards, spec: jax.P, shape: tuple[int, ...], region: Region) -> Shards:
    joined = spec_axes(spec)
    axes = tuple(axis for axis in x.axes if axis not in joined)
    convert = manually(
        partial(_restacked, before=x.axes, after=axes),
        region,
        [stacked_spec(x.ndim, x.axes)],
        jax.P(*spec_of(by_dimension(spec, x.ndim)), *axes),
    )
    whole = convert(x.stacked)
    for dim, size in enumerate(shape):
        if whole.shape[dim] != size:
            whole = lax.slice_in_dim(_unsplit(whole, dim), 0, size, axis=dim)
    left = Region(region.mesh, region.manual.difference(joined), tuple(region.cuts_over(axes)))
    return Shards(whole, axes, left)


def _restacked(x: jax.Array, before: Sequence[str], after: Sequence[str]) -> jax.Array:
    return stack_locally(lax.squeeze(x, range(x.ndim - len(before), x.ndim)), after)


def _unsplit(x: jax.Array, dim: int) -> jax.Array:
    """An Explicit axis cannot split a dimension whose size changes unevenly."""
    now = jax.typeof(x).sharding
    spec = jax.P(*(None if d == dim else entry for d, entry in enumerate(now.spec)))
    return laid_out(x, spec, Region(now.mesh, free_axes(now.mesh)))

"""Named axes inside ``shard_map`` and ``vmap``: which are bound, and what varies over them.

An axis is *bound* where a collective may name it. Inside ``shard_map``, each value's type also
lists its *varying manual axes* (VMA): the axes over which it may differ between devices. JAX
requires an op's operands to have the same VMA.
"""

from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh
from jax.typing import ArrayLike

from flax_xla_ops._core import compat
from flax_xla_ops._core.specs import check_mesh_axes
from flax_xla_ops._core.types import Aval, AxisNames, BoundAxes


def to_axis_tuple(axis_name: Hashable | Collection[Hashable]) -> tuple[Any, ...]:
    """Returns one axis name, or a tuple or list of them, as a tuple."""
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def is_bound(name: Hashable) -> bool:
    """Returns whether an enclosing ``shard_map`` or ``vmap`` has bound the axis ``name``."""
    try:
        lax.axis_size(name)
    except compat.UnboundAxisError:
        return False
    return True


def resolve_bound_axes(axis_name: AxisNames | Hashable) -> tuple[Any, ...]:
    """Returns the axes that a collective over ``axis_name`` has to run over.

    With no mesh, unbound names are dropped, so that per-shard code also runs on one device.
    Axes of size 1 are dropped too, unless they are manual axes of the mesh.

    Raises:
        ValueError: If there is a mesh, and a name is unknown, repeated or not bound.
    """
    names, mesh = to_axis_tuple(axis_name), jax.sharding.get_abstract_mesh()
    bound = tuple(filter(is_bound, names))
    if not mesh.empty:
        not_from_vmap = [name for name in names if name in mesh.axis_names or name not in bound]
        check_mesh_axes("axis_name", axis_name, not_from_vmap, mesh)
        if bound != names:
            raise ValueError(
                f"axis_name is {axis_name!r}, but this is not per-shard code over "
                f"{[name for name in names if name not in bound]}. Pass Shards from "
                "full_to_shard, or call it inside per_shard, with these among its axis_names."
            )
    return tuple(name for name in bound if name in mesh.manual_axes or lax.axis_size(name) != 1)


def bound_mesh_axes(mesh: AbstractMesh) -> tuple[str, ...]:
    """Returns the mesh axes that enclosing per-shard code has bound.

    These are the manual axes, and any of size 1 that ``safe_shard_map`` has bound without
    making them manual.
    """
    return tuple(
        axis
        for axis, size in mesh.shape.items()
        if axis in mesh.manual_axes or (size == 1 and is_bound(axis))
    )


def unbound_mesh_axes(mesh: AbstractMesh) -> frozenset[str]:
    """Returns the mesh axes that no enclosing per-shard code has bound."""
    return frozenset(mesh.axis_names).difference(bound_mesh_axes(mesh))


def axis_size(axes: BoundAxes) -> int:
    """Returns ``lax.axis_size(axes)``, or 1 if there are no axes."""
    return lax.axis_size(axes) if axes else 1


def axis_index(axes: BoundAxes) -> jax.Array:
    """Returns ``lax.axis_index(axes)``, or 0 if there are no axes."""
    return lax.axis_index(axes) if axes else jnp.int32(0)


def varying_axes(*values: ArrayLike | Aval) -> frozenset[str]:
    """Returns the manual axes over which any of these arrays or avals varies."""
    avals = (x if isinstance(x, Aval) else jax.typeof(x) for x in values)
    return frozenset[str]().union(*map(compat.get_varying_axes, avals))


def tracks_vma(axes: BoundAxes) -> bool:
    """Returns whether types record variation over ``axes``.

    They do not for ``vmap``'s axes, nor under ``check_vma=False``.
    """
    return bool(axes) and bool(varying_axes(lax.axis_index(axes)))


def match_vma(values: Sequence[jax.Array], extra_axes: Iterable[str] = ()) -> list[jax.Array]:
    """Casts each of ``values`` to vary over every axis that any does, and over ``extra_axes``."""
    union = varying_axes(*values).union(extra_axes)

    def cast(x: jax.Array) -> jax.Array:
        missing = tuple(union - varying_axes(x))
        return lax.pcast(x, missing, to="varying") if missing else x

    return list(map(cast, values))


def cast_to_varying(x: jax.Array, axes: tuple[Any, ...]) -> jax.Array:
    """Casts ``x`` to vary over those of ``axes`` that types track.

    lax's collectives refuse an operand that varies over only some of their axes.
    """
    return match_vma([x], [axis for axis in axes if tracks_vma((axis,))])[0]

"""Named axes inside ``shard_map`` and ``vmap``: their sizes, and what varies over them."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh

from flax_xla_ops._core.specs import check_mesh_axes


def varying_axes(*values: Any) -> frozenset[str]:
    """The ``shard_map`` axes along which any of these arrays or types differs by device."""
    types = (x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x) for x in values)
    return frozenset[str]().union(*(t.manual_axis_type.varying for t in types))


def match_vma(values: Sequence[Any], also: Iterable[str] = ()) -> list[jax.Array]:
    """Types each of ``values`` as varying wherever any of them does."""
    union = varying_axes(*values).union(also)
    missing = [tuple(union - varying_axes(x)) for x in values]
    pairs = zip(values, missing, strict=True)
    return [jax.lax.pcast(x, axes, to="varying") if axes else x for x, axes in pairs]


def to_axis_tuple(axis_name: Any) -> tuple[Any, ...]:
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def resolve_bound_axes(axis_name: Any) -> tuple[Any, ...]:
    """The axes that a collective runs over. With no mesh, only ``vmap``'s are left."""
    names, mesh = to_axis_tuple(axis_name), jax.sharding.get_abstract_mesh()
    bound = tuple(filter(is_bound, names))
    if not mesh.empty:
        of_mesh = [name for name in names if name in mesh.axis_names or name not in bound]
        check_mesh_axes("axis_name", axis_name, of_mesh, mesh)
        if bound != names:
            raise ValueError(
                f"axis_name is {axis_name!r}, but this is not per-shard code over "
                f"{[name for name in names if name not in bound]}. Pass Shards from "
                "full_to_shard, or call it inside per_shard, with these among its axis_names."
            )
    return tuple(name for name in bound if name in mesh.manual_axes or lax.axis_size(name) != 1)


def is_bound(name: Hashable) -> bool:
    try:
        lax.axis_size(name)
    except NameError:
        return False
    return True


def axis_size(axes: tuple[Any, ...]) -> int:
    """How many devices lie along bound ``axes``."""
    return lax.axis_size(axes) if axes else 1


def tracks_vma(axes: tuple[Any, ...]) -> bool:
    """False under ``vmap`` and ``check_vma=False``, whose types never vary."""
    return bool(axes) and bool(varying_axes(lax.axis_index(axes)))


def cast_to_varying(x: jax.Array, axes: tuple[Any, ...]) -> jax.Array:
    """lax's collectives refuse an operand that varies over only some of their axes."""
    return match_vma([x], [axis for axis in axes if tracks_vma((axis,))])[0]


def free_axes(mesh: AbstractMesh) -> frozenset[str]:
    """The axes that no enclosing per-shard code has taken."""
    return frozenset(mesh.axis_names).difference(taken_axes(mesh))


def taken_axes(mesh: AbstractMesh) -> tuple[str, ...]:
    """The manual axes, and those of one device that ``safe_shard_map`` has bound without the mesh."""
    return tuple(
        axis
        for axis, size in mesh.shape.items()
        if axis in mesh.manual_axes or (size == 1 and is_bound(axis))
    )


def axis_index(axes: tuple[Any, ...]) -> jax.Array:
    """``replica_id`` along bound ``axes``, of which there may be none."""
    return lax.axis_index(axes) if axes else jnp.int32(0)

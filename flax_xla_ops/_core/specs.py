"""Reads, builds and checks a ``PartitionSpec``.

A spec has one *entry* for each dimension: ``None``, a mesh axis, or a tuple of mesh axes. In the
checks, ``name`` is the argument's name, as the error should give it.
"""

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any

import jax

from flax_xla_ops._core.types import AnyMesh, Aval, PyTree, Shape, SpecEntry


def is_spec(x: object) -> bool:
    """Returns whether ``x`` is a ``PartitionSpec``, or ``None``, which stands for replicated."""
    return x is None or isinstance(x, jax.P)


def entry_axes(entry: SpecEntry) -> tuple[str, ...]:
    """Returns the mesh axes in one entry of a spec."""
    if entry is None or entry is jax.P.UNCONSTRAINED:
        return ()
    return entry if isinstance(entry, tuple) else (entry,)  # type: ignore[return-value]


def spec_axes(spec: jax.P) -> list[str]:
    """Returns all the mesh axes in ``spec``, in order."""
    return [axis for entry in spec for axis in entry_axes(entry)]


def count_shards(mesh: AnyMesh, entry: SpecEntry) -> int:
    """Returns the number of shards into which ``entry`` splits its dimension."""
    return math.prod(mesh.shape[axis] for axis in entry_axes(entry))


def axes_per_dim(spec: jax.P, rank: int) -> list[tuple[str, ...]]:
    """Returns the mesh axes that shard each of ``rank`` dimensions."""
    return [*map(entry_axes, spec), *[()] * (rank - len(spec))]


def spec_from_axes(per_dim: Collection[tuple[str, ...]]) -> jax.P:
    """Builds a spec from the mesh axes of each dimension. It undoes ``axes_per_dim``."""
    return jax.P(*(axes or None for axes in per_dim))


def filter_spec(spec: jax.P, axes: Collection[str]) -> jax.P:
    """Returns ``spec`` with only the mesh axes in ``axes``. Unconstrained entries stay so."""

    def filter_entry(entry: SpecEntry) -> SpecEntry:
        if entry is jax.P.UNCONSTRAINED:
            return entry
        return tuple(axis for axis in entry_axes(entry) if axis in axes) or None

    return jax.P(*map(filter_entry, spec))


def inherit_spec(aval: Aval, shape: Sequence[int], dims: Iterable[int] | None = None) -> jax.P:
    """Returns the spec for a result that keeps an operand's Explicit sharding where it can.

    A dimension whose new size does not divide into its shards becomes replicated.

    Args:
        aval: The operand's type.
        shape: The result's shape.
        dims: The operand's dimension behind each of the result's. By default, the same one.
    """
    mesh, spec = aval.sharding.mesh, aval.sharding.spec
    entries = [spec[dim] for dim in (range(aval.ndim) if dims is None else dims)]
    inherited = (
        entry if entry is None or size % count_shards(mesh, entry) == 0 else None
        for entry, size in zip(entries, shape, strict=True)
    )
    return jax.P(*inherited)


def broadcast_specs(
    name: str, specs: PyTree, tree: PyTree, is_leaf: Callable[[Any], bool]
) -> list[jax.P]:
    """Returns a spec for each leaf of ``tree``, given ``specs`` for a prefix of it.

    ``None`` among ``specs`` stands for replicated.
    """
    prefix = jax.tree.map(lambda spec: jax.P() if spec is None else spec, specs, is_leaf=is_spec)
    for spec in jax.tree.leaves(prefix):
        check_is_spec(name, spec)
    skeleton = jax.tree.map(lambda _: "array", tree, is_leaf=is_leaf)
    try:
        return jax.tree.leaves(jax.tree.broadcast(prefix, skeleton))
    except ValueError as error:
        raise ValueError(
            f"{name} is {specs}, but the arrays come as {jax.tree.structure(skeleton)}. "
            "Pass one spec for all, or a pytree of specs that is a prefix of theirs."
        ) from error


def check_is_spec(name: str, spec: object) -> None:
    """Checks that ``spec`` is a ``PartitionSpec``. ``None`` does not pass."""
    if not isinstance(spec, jax.P):
        raise TypeError(f"{name} is {spec!r}. Pass a PartitionSpec, as in jax.P('data').")


def check_spec(name: str, spec: jax.P, shape: Shape, mesh: AnyMesh) -> None:
    """Checks ``spec`` against the rank of ``shape``, and against ``mesh`` unless that is empty."""
    if len(spec) > len(shape):
        raise ValueError(
            f"{name} is {spec}, which is longer than the rank of an array of shape {shape}. "
            f"Give it at most {len(shape)} entries."
        )
    if not mesh.empty:
        check_mesh_axes(name, spec, spec_axes(spec), mesh)


def check_mesh_axes(name: str, value: object, axes: Collection[Hashable], mesh: AnyMesh) -> None:
    """Checks that ``axes``, which an argument's ``value`` names, are distinct axes of ``mesh``."""
    for axis in axes:
        if axis not in mesh.axis_names:
            raise ValueError(
                f"{name} is {value!r}, but the mesh has no axis {axis!r}. "
                f"Use one of {mesh.axis_names}."
            )
        if list(axes).count(axis) > 1:
            raise ValueError(f"{name} is {value!r}, which uses axis {axis!r} twice. Use it once.")

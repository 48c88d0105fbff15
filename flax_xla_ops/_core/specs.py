"""Reading and checking a ``PartitionSpec``."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh


def spec_axes(spec: jax.P) -> list[str]:
    return [axis for entry in spec for axis in entry_axes(entry)]


def is_spec(x: Any) -> bool:
    return x is None or isinstance(x, jax.P)


def check_is_spec(name: str, spec: Any) -> None:
    if not isinstance(spec, jax.P):
        raise TypeError(f"{name} is {spec!r}. Pass a PartitionSpec, as in jax.P('data').")


def check_spec(name: str, spec: jax.P, shape: tuple[int, ...], mesh: AbstractMesh) -> None:
    if len(spec) > len(shape):
        raise ValueError(
            f"{name} is {spec}, which is longer than the rank of an array of shape {shape}. "
            f"Give it at most {len(shape)} entries."
        )
    if not mesh.empty:
        check_mesh_axes(name, spec, spec_axes(spec), mesh)


def filter_spec(spec: jax.P, axes: Collection[str]) -> jax.P:
    """``spec`` without any other mesh axes."""

    def kept(entry: Any) -> Any:
        if entry is jax.P.UNCONSTRAINED:
            return entry
        return tuple(axis for axis in entry_axes(entry) if axis in axes) or None

    return jax.P(*map(kept, spec))


def axes_per_dim(spec: jax.P, rank: int) -> list[tuple[str, ...]]:
    """The axes that split each of ``rank`` dimensions."""
    return [*map(entry_axes, spec), *[()] * (rank - len(spec))]


def spec_from_axes(dimensions: Collection[tuple[str, ...]]) -> jax.P:
    """The inverse of ``axes_per_dim``."""
    return jax.P(*(axes or None for axes in dimensions))


def broadcast_specs(
    name: str, specs: Any, tree: Any, is_leaf: Callable[[Any], bool]
) -> list[jax.P]:
    """A spec for each leaf of ``tree``, from a prefix of it. ``None`` stands for replicated."""
    given = jax.tree.map(lambda spec: jax.P() if spec is None else spec, specs, is_leaf=is_spec)
    for spec in jax.tree.leaves(given):
        check_is_spec(name, spec)
    shape = jax.tree.map(lambda _: "array", tree, is_leaf=is_leaf)
    try:
        return jax.tree.leaves(jax.tree.broadcast(given, shape))
    except ValueError as error:
        raise ValueError(
            f"{name} is {specs}, but the arrays come as {jax.tree.structure(shape)}. "
            "Pass one spec for all, or a pytree of specs that is a prefix of theirs."
        ) from error


def entry_axes(entry: Any) -> tuple[str, ...]:
    """The mesh axes in one entry of a ``PartitionSpec``."""
    if entry is None or entry is jax.P.UNCONSTRAINED:
        return ()
    return entry if isinstance(entry, tuple) else (entry,)


def count_shards(mesh: Any, entry: Any) -> int:
    """How many ways one entry of a ``PartitionSpec`` splits its dimension."""
    return math.prod(mesh.shape[name] for name in entry_axes(entry))


def inherit_spec(x: Any, shape: Sequence[int], dims: Iterable[int] | None = None) -> jax.P:
    """The Explicit split of type ``x``'s ``dims``, wherever it divides the new ``shape``."""
    mesh, spec = x.sharding.mesh, x.sharding.spec
    entries = [spec[dim] for dim in (range(x.ndim) if dims is None else dims)]
    pairs = zip(entries, shape, strict=True)
    return jax.P(*(e if e is None or n % count_shards(mesh, e) == 0 else None for e, n in pairs))


def check_mesh_axes(name: str, given: Any, axes: Collection[Any], mesh: AbstractMesh) -> None:
    """Checks the ``axes`` that the argument ``name``, which is ``given``, mentions."""
    for axis in axes:
        if axis not in mesh.axis_names:
            raise ValueError(
                f"{name} is {given!r}, but the mesh has no axis {axis!r}. "
                f"Use one of {mesh.axis_names}."
            )
        if list(axes).count(axis) > 1:
            raise ValueError(f"{name} is {given!r}, which uses axis {axis!r} twice. Use it once.")

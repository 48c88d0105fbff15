"""Reading and checking a ``PartitionSpec``."""

from collections.abc import Callable, Collection
from typing import Any

import jax
from jax.sharding import AbstractMesh

from flax_xla_ops._core.mesh import axis_names
from flax_xla_ops._core.region import check_known


def spec_axes(spec: jax.P) -> list[str]:
    return [axis for entry in spec for axis in axis_names(entry)]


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
        check_known(name, spec, spec_axes(spec), mesh)


def only(spec: jax.P, axes: Collection[str]) -> jax.P:
    """``spec`` without any other mesh axes."""

    def kept(entry: Any) -> Any:
        if entry is jax.P.UNCONSTRAINED:
            return entry
        return tuple(axis for axis in axis_names(entry) if axis in axes) or None

    return jax.P(*map(kept, spec))


def by_dimension(spec: jax.P, rank: int) -> list[tuple[str, ...]]:
    """The axes that split each of ``rank`` dimensions."""
    return [*map(axis_names, spec), *[()] * (rank - len(spec))]


def spec_of(dimensions: Collection[tuple[str, ...]]) -> jax.P:
    """The inverse of ``by_dimension``."""
    return jax.P(*(axes or None for axes in dimensions))


def spread(name: str, specs: Any, tree: Any, is_leaf: Callable[[Any], bool]) -> list[jax.P]:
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

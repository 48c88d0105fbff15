"""Which mesh is in force, and how a ``PartitionSpec`` reads on it."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh


class Split(NamedTuple):
    """How finely XLA may split the arrays that an algorithm sees. It cannot know where."""

    devices: int = 1
    by_one_axis: int = 1
    """The least multiple of every mesh axis's size."""
    several_axes: bool = False
    """Also true if that cannot be told."""


WHOLE = Split()


def mesh_in_force(*operands: Any) -> AbstractMesh:
    """JAX's current mesh, else the first that an operand lies on. It may be empty."""
    mesh = jax.sharding.get_abstract_mesh()
    own = (jax.typeof(x).sharding.mesh for x in operands)
    return next((found for found in (mesh, *own) if not found.empty), mesh)


def is_partitioned(*operands: Any) -> bool:
    """Whether XLA may split these arrays over several devices."""
    mesh = mesh_in_force(*operands)
    return device_count(mesh, (*mesh.auto_axes, *mesh.explicit_axes)) > 1


def axis_names(entry: Any) -> tuple[str, ...]:
    """The mesh axes in one entry of a ``PartitionSpec``."""
    if entry is None or entry is jax.P.UNCONSTRAINED:
        return ()
    return entry if isinstance(entry, tuple) else (entry,)


def device_count(mesh: Any, entry: Any) -> int:
    """How many ways one entry of a ``PartitionSpec`` splits its dimension."""
    return math.prod(mesh.shape[name] for name in axis_names(entry))


def keep_whole(x: jax.Array, dim: int) -> jax.Array:
    """Stops XLA from splitting ``dim`` over Auto axes, and leaves it free elsewhere."""
    mesh = mesh_in_force(x)
    if not mesh.auto_axes:
        return x
    spec = [None if d == dim % x.ndim else jax.P.UNCONSTRAINED for d in range(x.ndim)]
    return jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, jax.P(*spec)))


def replicate_unplaced(*operands: jax.Array) -> list[jax.Array]:
    """On an Explicit mesh, types arrays that were made outside it as replicated.

    Without a type on the mesh, lax cannot tell where their gradients belong.
    """
    mesh = mesh_in_force(*operands)
    return [
        jax.reshard(x, jax.NamedSharding(mesh, jax.P()))
        if mesh.explicit_axes and jax.typeof(x).sharding.mesh.empty
        else x
        for x in operands
    ]


def varying_axes(*values: Any) -> frozenset[str]:
    """The ``shard_map`` axes along which any of these arrays or types differs by device."""
    types = (x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x) for x in values)
    return frozenset[str]().union(*(t.manual_axis_type.varying for t in types))


def vary_alike(values: Sequence[Any], also: Iterable[str] = ()) -> list[jax.Array]:
    """Types each of ``values`` as varying wherever any of them does."""
    union = varying_axes(*values).union(also)
    missing = [tuple(union - varying_axes(x)) for x in values]
    pairs = zip(values, missing, strict=True)
    return [jax.lax.pcast(x, axes, to="varying") if axes else x for x, axes in pairs]


def inherited_spec(x: Any, shape: Sequence[int], dims: Iterable[int] | None = None) -> jax.P:
    """The Explicit split of type ``x``'s ``dims``, wherever it divides the new ``shape``."""
    mesh, spec = x.sharding.mesh, x.sharding.spec
    entries = [spec[dim] for dim in (range(x.ndim) if dims is None else dims)]
    pairs = zip(entries, shape, strict=True)
    return jax.P(*(e if e is None or n % device_count(mesh, e) == 0 else None for e, n in pairs))


def left_to_xla(run: Callable[..., Any], operands: Any, out_specs: Any) -> Any:
    """``run(*operands)``, partitioned by XLA if Explicit axes split any operand.

    Slices, sorts and scatters refuse an Explicit axis that XLA itself can partition.
    """
    leaves = jax.tree.leaves(operands)
    if not any(entry for x in leaves for entry in jax.typeof(x).sharding.spec):
        return run(*operands)
    mesh = mesh_in_force(*leaves)
    with jax.sharding.use_abstract_mesh(mesh):
        on_auto_axes = jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=out_specs)
        return on_auto_axes(*operands)


def partitioned(run: Callable[..., Any], operands: Any, out_specs: Any) -> Any:
    """``left_to_xla``, with gradients inside a ``shard_map`` that leaves some axes Explicit.

    JAX cannot carry what was computed on Auto axes out of such a region, so the backward
    pass keeps only the operands. XLA merges what it recomputes.
    """
    split = any(entry for x in jax.tree.leaves(operands) for entry in jax.typeof(x).sharding.spec)
    whole = partial(left_to_xla, run, out_specs=out_specs)
    if split and jax.sharding.get_abstract_mesh().manual_axes:
        return jax.checkpoint(whole, prevent_cse=False)(operands)
    return whole(operands)

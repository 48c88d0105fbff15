"""Which mesh is in force, and how a ``PartitionSpec`` reads on it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.sharding import AbstractMesh

from flax_xla_ops._core.specs import count_shards


def resolve_mesh(*operands: Any) -> AbstractMesh:
    """JAX's current mesh, else the first that an operand lies on. It may be empty."""
    mesh = jax.sharding.get_abstract_mesh()
    own = (jax.typeof(x).sharding.mesh for x in operands)
    return next((found for found in (mesh, *own) if not found.empty), mesh)


def is_partitioned(*operands: Any) -> bool:
    """Whether XLA may split these arrays over several devices."""
    mesh = resolve_mesh(*operands)
    return count_shards(mesh, (*mesh.auto_axes, *mesh.explicit_axes)) > 1


def constrain_unsharded(x: jax.Array, dim: int) -> jax.Array:
    """Stops XLA from splitting ``dim`` over Auto axes, and leaves it free elsewhere."""
    mesh = resolve_mesh(x)
    if not mesh.auto_axes:
        return x
    spec = [None if d == dim % x.ndim else jax.P.UNCONSTRAINED for d in range(x.ndim)]
    return jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, jax.P(*spec)))


def replicate_unplaced(*operands: jax.Array) -> list[jax.Array]:
    """On an Explicit mesh, types arrays that were made outside it as replicated.

    Without a type on the mesh, lax cannot tell where their gradients belong.
    """
    mesh = resolve_mesh(*operands)
    return [
        jax.reshard(x, jax.NamedSharding(mesh, jax.P()))
        if mesh.explicit_axes and jax.typeof(x).sharding.mesh.empty
        else x
        for x in operands
    ]


def call_with_auto_axes(run: Callable[..., Any], operands: Any, out_specs: Any) -> Any:
    """``run(*operands)``, partitioned by XLA if Explicit axes split any operand.

    Slices, sorts and scatters refuse an Explicit axis that XLA itself can partition.
    """
    leaves = jax.tree.leaves(operands)
    if not any(entry for x in leaves for entry in jax.typeof(x).sharding.spec):
        return run(*operands)
    mesh = resolve_mesh(*leaves)
    with jax.sharding.use_abstract_mesh(mesh):
        on_auto_axes = jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=out_specs)
        return on_auto_axes(*operands)


def auto_partition(run: Callable[..., Any], operands: Any, out_specs: Any) -> Any:
    """``call_with_auto_axes``, with gradients inside a ``shard_map`` that leaves some axes Explicit.

    JAX cannot carry what was computed on Auto axes out of such a region, so the backward
    pass keeps only the operands. XLA merges what it recomputes.
    """
    split = any(entry for x in jax.tree.leaves(operands) for entry in jax.typeof(x).sharding.spec)
    whole = partial(call_with_auto_axes, run, out_specs=out_specs)
    if split and jax.sharding.get_abstract_mesh().manual_axes:
        return jax.checkpoint(whole, prevent_cse=False)(operands)
    return whole(operands)


def put_on_mesh(x: Any) -> Any:
    """Puts on the mesh an array that is committed to one device, which ``jit`` would refuse."""
    concrete = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
    if concrete and x.committed and jax.typeof(x).sharding.mesh.empty:
        with jax.core.eval_context():
            return x if jax.sharding.get_mesh().empty else jax.device_put(x, jax.P())
    return x


def colocate(values: Sequence[Any]) -> list[Any]:
    """With no current mesh, puts eager arrays on the one that any of them lies on."""
    arrays = [x for x in values if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)]
    placed = [x for x in arrays if not jax.typeof(x).sharding.mesh.empty]
    if not placed or len(placed) == len(arrays) or not jax.sharding.get_abstract_mesh().empty:
        return list(values)
    unplaced = set(map(id, arrays)).difference(map(id, placed))
    everywhere = jax.NamedSharding(placed[0].sharding.mesh, jax.P())  # type: ignore[attr-defined]
    return [jax.device_put(x, everywhere) if id(x) in unplaced else x for x in values]

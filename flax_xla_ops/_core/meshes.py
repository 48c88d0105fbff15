"""Finds an op's mesh, places arrays on it, and hands Explicit axes over to XLA's partitioner.

Sharding over *Explicit* axes is part of an array's type, so it is known while tracing. Sharding
over *Auto* axes is XLA's choice, made while compiling. For Manual axes, see ``manual_axes``.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.sharding import AbstractMesh
from jax.typing import ArrayLike

from flax_xla_ops._core import compat
from flax_xla_ops._core.specs import count_shards
from flax_xla_ops._core.types import PyTree


def resolve_mesh(*operands: ArrayLike | jax.ShapeDtypeStruct) -> AbstractMesh:
    """Returns the current mesh, or else that of the first operand with one. It may be empty."""
    current = jax.sharding.get_abstract_mesh()
    operand_meshes = (jax.typeof(x).sharding.mesh for x in operands)
    return next((mesh for mesh in (current, *operand_meshes) if not mesh.empty), current)


def is_partitioned(*operands: ArrayLike) -> bool:
    """Returns whether the mesh has Auto or Explicit axes that may shard these arrays."""
    mesh = resolve_mesh(*operands)
    return count_shards(mesh, (*mesh.auto_axes, *mesh.explicit_axes)) > 1


def constrain_unsharded(x: jax.Array, dim: int) -> jax.Array:
    """Stops XLA from sharding ``dim`` over Auto axes, and leaves the other dimensions to it."""
    mesh = resolve_mesh(x)
    if not mesh.auto_axes:
        return x
    spec = [None if d == dim % x.ndim else jax.P.UNCONSTRAINED for d in range(x.ndim)]
    return jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, jax.P(*spec)))


def auto_partition(
    f: Callable[..., PyTree], operands: Sequence[PyTree], out_specs: PyTree
) -> PyTree:
    """Returns ``f(*operands)``, letting XLA partition it as if Explicit axes were Auto.

    JAX refuses many slices, sorts and scatters along a dimension that an Explicit axis shards,
    although XLA can partition them. If no Explicit axis shards an operand, this just calls ``f``.

    Args:
        f: The function to call.
        operands: Its arguments, which are pytrees of arrays.
        out_specs: How Explicit axes shard the results: one spec, or a pytree of them.
    """
    if not any(entry for x in jax.tree.leaves(operands) for entry in jax.typeof(x).sharding.spec):
        return f(*operands)
    call = partial(_call_with_auto_axes, f, out_specs=out_specs)
    if jax.sharding.get_abstract_mesh().manual_axes:
        # JAX cannot carry residuals computed on Auto axes out of a shard_map that leaves those
        # axes Explicit, so save only the operands. XLA merges the recomputation away.
        return jax.checkpoint(call, prevent_cse=False)(operands)
    return call(operands)


def _call_with_auto_axes(
    f: Callable[..., PyTree], operands: Sequence[PyTree], out_specs: PyTree
) -> PyTree:
    mesh = resolve_mesh(*jax.tree.leaves(operands))
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(f, axes=mesh.explicit_axes, out_sharding=out_specs)(*operands)


def replicate_unplaced(*operands: jax.Array) -> list[jax.Array]:
    """Replicates the operands that have no mesh, if the mesh has Explicit axes.

    Without a mesh in an operand's type, lax cannot tell how to shard its gradient.
    """
    mesh = resolve_mesh(*operands)
    return [
        jax.reshard(x, jax.NamedSharding(mesh, jax.P()))
        if mesh.explicit_axes and not _has_mesh(x)
        else x
        for x in operands
    ]


def put_on_mesh(x: Any) -> Any:
    """Replicates ``x`` over the current mesh if it is an array committed to one device.

    ``jit`` would refuse such an array. Anything else is returned unchanged.
    """
    if _is_concrete(x) and x.committed and not _has_mesh(x):
        with compat.eval_context():
            return x if jax.sharding.get_mesh().empty else jax.device_put(x, jax.P())
    return x


def colocate(values: Sequence[Any]) -> list[Any]:
    """Replicates concrete arrays that have no mesh over the mesh of the first that has one.

    It does nothing if there is a current mesh. Other values are returned unchanged.
    """
    arrays = list(filter(_is_concrete, values))
    placed = list(filter(_has_mesh, arrays))
    if not placed or len(placed) == len(arrays) or not jax.sharding.get_abstract_mesh().empty:
        return list(values)
    replicated = jax.NamedSharding(placed[0].sharding.mesh, jax.P())
    return [
        jax.device_put(x, replicated) if _is_concrete(x) and not _has_mesh(x) else x for x in values
    ]


def _is_concrete(x: object) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)


def _has_mesh(x: ArrayLike) -> bool:
    return not jax.typeof(x).sharding.mesh.empty

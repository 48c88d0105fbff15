"""Which mesh is in force, and how a ``PartitionSpec`` reads on it."""

import math
from typing import Any

import jax
from jax.sharding import AbstractMesh


def mesh_in_force(*operands: Any) -> AbstractMesh:
    """JAX's current mesh, else the first that an operand lies on. It may be empty."""
    mesh = jax.sharding.get_abstract_mesh()
    own = (jax.typeof(x).sharding.mesh for x in operands)
    return next((found for found in (mesh, *own) if not found.empty), mesh)


def axis_names(entry: Any) -> tuple[str, ...]:
    """The mesh axes in one entry of a ``PartitionSpec``."""
    if entry is None or entry is jax.P.UNCONSTRAINED:
        return ()
    return entry if isinstance(entry, tuple) else (entry,)


def device_count(mesh: Any, entry: Any) -> int:
    """How many ways one entry of a ``PartitionSpec`` splits its dimension."""
    return math.prod(mesh.shape[name] for name in axis_names(entry))

"""Meshes and sharding annotations, alike on Auto and Explicit axes."""

from flax_xla_ops.spmd.annotations import shard
from flax_xla_ops.spmd.meshes import make_mesh

__all__ = ["make_mesh", "shard"]

"""Meshes, annotations and per-shard code, alike on Auto and Explicit axes.

With no mesh, the same code runs on one device.
"""

from flax_xla_ops.spmd.annotations import shard
from flax_xla_ops.spmd.collectives import all_gather, all_reduce, reduce_scatter
from flax_xla_ops.spmd.conversions import full_to_shard, shard_to_full
from flax_xla_ops.spmd.halos import halo_exchange
from flax_xla_ops.spmd.mailbox import receive_timeout
from flax_xla_ops.spmd.mapping import per_shard
from flax_xla_ops.spmd.meshes import make_mesh
from flax_xla_ops.spmd.pipelines import pipeline
from flax_xla_ops.spmd.replicas import replica_id, valid_mask
from flax_xla_ops.spmd.reports import Collective, Report, report
from flax_xla_ops.spmd.routes import route
from flax_xla_ops.spmd.shards import Shards
from flax_xla_ops.spmd.testing import assert_matches_one_device

__all__ = [
    "Collective",
    "Report",
    "Shards",
    "all_gather",
    "all_reduce",
    "assert_matches_one_device",
    "full_to_shard",
    "halo_exchange",
    "make_mesh",
    "per_shard",
    "pipeline",
    "receive_timeout",
    "reduce_scatter",
    "replica_id",
    "report",
    "route",
    "shard",
    "shard_to_full",
    "valid_mask",
]

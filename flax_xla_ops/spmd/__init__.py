"""Meshes, sharding annotations and per-shard code that work on both Auto and Explicit axes.

With no mesh, the same code runs on one device.
"""

from flax_xla_ops.spmd._annotations import shard
from flax_xla_ops.spmd._collectives.collectives import all_gather, all_reduce, reduce_scatter
from flax_xla_ops.spmd._collectives.halo_exchange import halo_exchange
from flax_xla_ops.spmd._collectives.mailbox import receive_timeout
from flax_xla_ops.spmd._collectives.route import route
from flax_xla_ops.spmd._mesh import make_mesh
from flax_xla_ops.spmd._pipeline import pipeline
from flax_xla_ops.spmd._report.report import Collective, Report, report
from flax_xla_ops.spmd._shards.conversions import full_to_shard, shard_to_full
from flax_xla_ops.spmd._shards.per_shard import per_shard
from flax_xla_ops.spmd._shards.replicas import replica_id, valid_mask
from flax_xla_ops.spmd._shards.shards import Shards
from flax_xla_ops.spmd._testing.assert_matches_one_device import assert_matches_one_device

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

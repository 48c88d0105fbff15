"""Rejects per-shard code that splits the sequence of an attention layer or a cache."""

import jax

from flax_xla_ops._core.manual_axes import varying_axes
from flax_xla_ops._core.specs import count_shards, entry_axes
from flax_xla_ops.spmd._shards.context import get_shard_context


def check_sequence_unsharded(x: jax.Array, dim: int, spec: jax.P | None = None) -> None:
    """Raises if a manual mesh axis splits dimension ``dim`` of ``x`` or of a cache's ``spec``."""
    if (context := get_shard_context()) is None:
        return
    sharded_dims = context.sharded_dims_over(varying_axes(x))
    splits = [sharded.axes for sharded in sharded_dims if sharded.find_non_batch_in(x) == dim]
    splits += map(entry_axes, tuple(spec or ())[dim : dim + 1])
    for axes in splits:
        if count_shards(context.mesh, tuple(context.manual.intersection(axes))) > 1:
            raise ValueError(
                f"Dimension {dim} of shape {x.shape} is the sequence, and per-shard code splits it "
                f"over {axes}, so each device would see only its part. Leave that axis to XLA, "
                "with spmd.shard."
            )

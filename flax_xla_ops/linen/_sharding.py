"""``spmd``'s functions as layers."""

from collections.abc import Collection
from dataclasses import KW_ONLY
from typing import Any

import jax
from flax import linen

from flax_xla_ops import spmd
from flax_xla_ops._core.types import AxisNames
from flax_xla_ops.spmd._shards.conversions import Pad


class Sharding(linen.Module):
    """``spmd.shard``: lays its input out as ``spec`` says, and its gradient as ``grad_spec``."""

    spec: jax.P
    grad_spec: jax.P | None = None

    def __call__(self, x: Any) -> Any:
        return spmd.shard(x, self.spec, self.grad_spec)


class ReplicaId(linen.Module):
    """``spmd.replica_id``: returns this device's position along ``axis_name``."""

    axis_name: AxisNames | None = None

    def __call__(self) -> Any:
        return spmd.replica_id(self.axis_name)


class FullToShard(linen.Module):
    """``spmd.full_to_shard``. Our layers take its result."""

    spec: Any
    _: KW_ONLY
    pad: Pad = None
    axis_names: Collection[str] | None = None

    def __call__(self, x: Any) -> Any:
        return spmd.full_to_shard(x, self.spec, pad=self.pad, axis_names=self.axis_names)


class ShardToFull(linen.Module):
    """``spmd.shard_to_full``."""

    spec: Any

    def __call__(self, x: Any, full_shape: Any = None) -> Any:
        return spmd.shard_to_full(x, self.spec, full_shape)

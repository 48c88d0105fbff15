"""A drop-in for ``flax.linen``: all of its names, with tuned layers in place of stock ones.

Parameter trees and initial values equal stock's, so checkpoints load both ways. Where one of our
layers takes an array it also takes ``spmd.Shards``, and then runs on each device's shard.
"""

from flax.linen import *  # noqa: F403

from flax_xla_ops._layers.functions import avg_pool as avg_pool  # type: ignore[assignment]
from flax_xla_ops._layers.functions import gelu as gelu  # type: ignore[assignment]
from flax_xla_ops._layers.functions import max_pool as max_pool  # type: ignore[assignment]
from flax_xla_ops._layers.functions import min_pool as min_pool
from flax_xla_ops.linen._attention import MultiHeadAttention as MultiHeadAttention  # type: ignore[assignment]
from flax_xla_ops.linen._attention import (
    MultiHeadDotProductAttention as MultiHeadDotProductAttention,
)
from flax_xla_ops.linen._attention import SelfAttention as SelfAttention  # type: ignore[assignment]
from flax_xla_ops.linen._cache import DynamicUpdateSlice as DynamicUpdateSlice
from flax_xla_ops.linen._cache import KVCache as KVCache
from flax_xla_ops.linen._conv import Conv as Conv  # type: ignore[assignment]
from flax_xla_ops.linen._conv import ConvTranspose as ConvTranspose  # type: ignore[assignment]
from flax_xla_ops.linen._dropout import Dropout as Dropout  # type: ignore[assignment]
from flax_xla_ops.linen._linear import ColumnParallelLinear as ColumnParallelLinear
from flax_xla_ops.linen._linear import Dense as Dense  # type: ignore[assignment]
from flax_xla_ops.linen._linear import DenseGeneral as DenseGeneral  # type: ignore[assignment]
from flax_xla_ops.linen._linear import Einsum as Einsum  # type: ignore[assignment]
from flax_xla_ops.linen._linear import Embed as Embed  # type: ignore[assignment]
from flax_xla_ops.linen._linear import RowParallelLinear as RowParallelLinear
from flax_xla_ops.linen._normalization import BatchNorm as BatchNorm  # type: ignore[assignment]
from flax_xla_ops.linen._normalization import LayerNorm as LayerNorm  # type: ignore[assignment]
from flax_xla_ops.linen._per_shard import PerShard as PerShard
from flax_xla_ops.linen._sharding import FullToShard as FullToShard
from flax_xla_ops.linen._sharding import ReplicaId as ReplicaId
from flax_xla_ops.linen._sharding import Sharding as Sharding
from flax_xla_ops.linen._sharding import ShardToFull as ShardToFull

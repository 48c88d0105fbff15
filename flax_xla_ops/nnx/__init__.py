"""A drop-in for ``flax.nnx``: all of its names, with tuned layers in place of stock ones.

Parameter trees and initial values equal stock's, so checkpoints load both ways. Where one of our
layers takes an array it also takes ``spmd.Shards``, and then runs on each device's shard.
"""

from flax.nnx import *  # noqa: F403

from flax_xla_ops._layers.functions import avg_pool as avg_pool  # type: ignore[assignment]
from flax_xla_ops._layers.functions import gelu as gelu  # type: ignore[assignment]
from flax_xla_ops._layers.functions import max_pool as max_pool  # type: ignore[assignment]
from flax_xla_ops._layers.functions import min_pool as min_pool  # type: ignore[assignment]
from flax_xla_ops.nnx._attention import MultiHeadAttention as MultiHeadAttention  # type: ignore[assignment]
from flax_xla_ops.nnx._cache import DynamicUpdateSlice as DynamicUpdateSlice
from flax_xla_ops.nnx._cache import KVCache as KVCache
from flax_xla_ops.nnx._conv import Conv as Conv  # type: ignore[assignment]
from flax_xla_ops.nnx._conv import ConvTranspose as ConvTranspose  # type: ignore[assignment]
from flax_xla_ops.nnx._dropout import Dropout as Dropout  # type: ignore[assignment]
from flax_xla_ops.nnx._embed import Embed as Embed  # type: ignore[assignment]
from flax_xla_ops.nnx._linear import ColumnParallelLinear as ColumnParallelLinear
from flax_xla_ops.nnx._linear import Einsum as Einsum  # type: ignore[assignment]
from flax_xla_ops.nnx._linear import Linear as Linear  # type: ignore[assignment]
from flax_xla_ops.nnx._linear import LinearGeneral as LinearGeneral  # type: ignore[assignment]
from flax_xla_ops.nnx._linear import RowParallelLinear as RowParallelLinear
from flax_xla_ops.nnx._normalization import BatchNorm as BatchNorm  # type: ignore[assignment]
from flax_xla_ops.nnx._normalization import LayerNorm as LayerNorm  # type: ignore[assignment]
from flax_xla_ops.nnx._per_shard import PerShard as PerShard
from flax_xla_ops.nnx._sharding import FullToShard as FullToShard
from flax_xla_ops.nnx._sharding import ReplicaId as ReplicaId
from flax_xla_ops.nnx._sharding import Sharding as Sharding
from flax_xla_ops.nnx._sharding import ShardToFull as ShardToFull

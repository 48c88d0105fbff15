"""A drop-in for ``flax.nnx``: all of its names, with tuned layers in place of stock ones.

Parameter trees and initial values equal stock's, so checkpoints load both ways.
"""

from flax.nnx import *  # noqa: F403

from flax_xla_ops.nnx._conv import Conv as Conv  # type: ignore[assignment]
from flax_xla_ops.nnx._conv import ConvTranspose as ConvTranspose  # type: ignore[assignment]
from flax_xla_ops.nnx._embed import Embed as Embed  # type: ignore[assignment]
from flax_xla_ops.nnx._normalization import BatchNorm as BatchNorm  # type: ignore[assignment]
from flax_xla_ops.nnx._normalization import LayerNorm as LayerNorm  # type: ignore[assignment]
from flax_xla_ops.ops import avg_pool as avg_pool  # type: ignore[assignment]
from flax_xla_ops.ops import gelu as gelu  # type: ignore[assignment]
from flax_xla_ops.ops import max_pool as max_pool  # type: ignore[assignment]
from flax_xla_ops.ops import min_pool as min_pool  # type: ignore[assignment]

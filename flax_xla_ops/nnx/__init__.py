"""A drop-in for ``flax.nnx``: all of its names, with tuned layers in place of stock ones.

Parameter trees and initial values equal stock's, so checkpoints load both ways.
"""

from typing import Any

import flax.nnx
from flax.nnx import *  # noqa: F403

from flax_xla_ops.nnx._conv import Conv, ConvTranspose  # type: ignore[assignment]
from flax_xla_ops.nnx._normalization import BatchNorm  # type: ignore[assignment]
from flax_xla_ops.ops import avg_pool, max_pool, min_pool  # type: ignore[assignment]


def __getattr__(name: str) -> Any:
    return getattr(flax.nnx, name)

"""Pure functions with the signatures of their twins in ``jax.lax`` and Flax."""

from flax_xla_ops.ops.activations import gelu
from flax_xla_ops.ops.conv import (
    ConvExplanation,
    conv_general_dilated,
    conv_transpose,
    explain_conv,
)
from flax_xla_ops.ops.normalization import batch_norm, layer_norm
from flax_xla_ops.ops.pool import avg_pool, max_pool, min_pool

__all__ = [
    "ConvExplanation",
    "avg_pool",
    "batch_norm",
    "conv_general_dilated",
    "conv_transpose",
    "explain_conv",
    "gelu",
    "layer_norm",
    "max_pool",
    "min_pool",
]

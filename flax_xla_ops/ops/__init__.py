"""Pure functions with the signatures of their twins in ``jax.lax``, ``jnp`` and Flax."""

from flax_xla_ops.ops.activations import gelu
from flax_xla_ops.ops.attention import dot_product_attention
from flax_xla_ops.ops.contractions import dot_general, einsum
from flax_xla_ops.ops.conv import (
    ConvExplanation,
    conv_general_dilated,
    conv_transpose,
    explain_conv,
)
from flax_xla_ops.ops.gathers import embed
from flax_xla_ops.ops.linalg import eigh, matrix_function, svd
from flax_xla_ops.ops.loops import while_loop
from flax_xla_ops.ops.losses import linear_cross_entropy
from flax_xla_ops.ops.normalization import batch_norm, layer_norm
from flax_xla_ops.ops.pool import avg_pool, max_pool, min_pool
from flax_xla_ops.ops.reductions import (
    reduce,
    reduce_window,
    scatter,
    scatter_mul,
    select_and_scatter,
)
from flax_xla_ops.ops.slices import dynamic_slice, dynamic_update_slice
from flax_xla_ops.ops.sorting import sort, sort_key_val, sort_with, top_k

__all__ = [
    "ConvExplanation",
    "avg_pool",
    "batch_norm",
    "conv_general_dilated",
    "conv_transpose",
    "dot_general",
    "dot_product_attention",
    "dynamic_slice",
    "dynamic_update_slice",
    "eigh",
    "einsum",
    "embed",
    "explain_conv",
    "gelu",
    "layer_norm",
    "linear_cross_entropy",
    "matrix_function",
    "max_pool",
    "min_pool",
    "reduce",
    "reduce_window",
    "scatter",
    "scatter_mul",
    "select_and_scatter",
    "sort",
    "sort_key_val",
    "sort_with",
    "svd",
    "top_k",
    "while_loop",
]

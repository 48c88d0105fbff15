"""Pure functions with the signatures of their counterparts in ``jax.lax``, ``jnp`` and Flax."""

from flax_xla_ops.ops._activations import gelu
from flax_xla_ops.ops._attention import dot_product_attention
from flax_xla_ops.ops._contractions import dot_general, einsum
from flax_xla_ops.ops._conv.conv_general_dilated import conv_general_dilated
from flax_xla_ops.ops._conv.conv_transpose import conv_transpose
from flax_xla_ops.ops._conv.explain import ConvExplanation, explain_conv
from flax_xla_ops.ops._cross_entropy import linear_cross_entropy
from flax_xla_ops.ops._explain import ExplainedOp, Explanation, explain
from flax_xla_ops.ops._gather import embed
from flax_xla_ops.ops._linalg.eigh import eigh
from flax_xla_ops.ops._linalg.matrix_function import matrix_function
from flax_xla_ops.ops._linalg.svd import svd
from flax_xla_ops.ops._normalization import batch_norm, layer_norm
from flax_xla_ops.ops._pool.pool import avg_pool, max_pool, min_pool
from flax_xla_ops.ops._reductions.reduce import reduce
from flax_xla_ops.ops._reductions.reduce_window import reduce_window
from flax_xla_ops.ops._reductions.scatter import scatter, scatter_mul
from flax_xla_ops.ops._reductions.select_and_scatter import select_and_scatter
from flax_xla_ops.ops._slices import dynamic_slice, dynamic_update_slice
from flax_xla_ops.ops._sorting.sort import sort, sort_key_val, top_k
from flax_xla_ops.ops._sorting.sort_with import sort_with
from flax_xla_ops.ops._while_loop.while_loop import while_loop

__all__ = [
    "ConvExplanation",
    "ExplainedOp",
    "Explanation",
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
    "explain",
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

"""Attention on one tile, and its derivative, which recomputes the weights of long rows."""

from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from flax_xla_ops._core.dtypes import upcast
from flax_xla_ops._core.types import PyTree
from flax_xla_ops._lowering.portable.attention.tiles import Operands, Positions, Tiling
from flax_xla_ops._lowering.portable.fusion import materialize

_MASKED = -0.7 * float(np.finfo("float32").max)
"""A hidden key's score, as in JAX."""

Results = tuple[jax.Array, jax.Array, jax.Array]
"""The output, each query's highest score, and the logarithm of its weights' sum relative to that.

The last two stay separate, because adding a large score would round the logarithm away.
"""


def blockwise_attention(
    tiling: Tiling, scale: ArrayLike, *operands: PyTree
) -> tuple[jax.Array, jax.Array]:
    """Returns the output and ``logsumexp`` for checked operands of rank 4."""
    q, k, v, bias, mask, query_lengths, key_lengths = operands
    (batch, queries, heads, depth), groups = q.shape, k.shape[2]

    def split_heads(x: jax.Array) -> jax.Array:
        count = 1 if x.shape[1] == 1 else groups
        return x.reshape(x.shape[0], count, x.shape[1] // count, *x.shape[2:])

    def expand_lengths(lengths: jax.Array) -> jax.Array:
        return lengths.reshape(batch, 1, 1, 1, 1)

    # Upcast, so that each block's share of a gradient is summed in float32.
    q, k, v = (split_heads(upcast(x).swapaxes(1, 2)) for x in (q, k, v))
    bias, mask = jax.tree.map(split_heads, (None if bias is None else bias.astype(q.dtype), mask))
    y, row_max, log_sum = _attend(
        tiling, Operands(q * scale, k, v, bias, mask, jax.tree.map(expand_lengths, key_lengths))
    )
    if jax.tree.leaves((bias, mask, key_lengths, tiling.before)):  # a query may see nothing
        y = jnp.where(row_max == _MASKED, v.mean(-2, keepdims=True), y)
    if query_lengths is not None:
        y = jnp.where(jnp.arange(queries)[:, None] < expand_lengths(query_lengths), y, 0)
    y = y.reshape(batch, heads, queries, depth).swapaxes(1, 2)
    log_sum = lax.stop_gradient(row_max + log_sum).reshape(batch, heads, queries).swapaxes(1, 2)
    return y.astype(tiling.dtype), log_sum.astype(tiling.dtype)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _attend(tiling: Tiling, operands: Operands) -> Results:
    return tiling.map(partial(_attend_tile, tiling), [operands], None)


def _attend_tile(
    tiling: Tiling, positions: Positions, operands: list[Operands], _: None
) -> Results:
    scores = _compute_scores(tiling, positions, *operands)
    row_max = lax.stop_gradient(scores).max(-1, keepdims=True)
    weights = materialize(jnp.exp(scores - row_max))
    total = weights.sum(-1, keepdims=True)
    return _weight_value_matmul(tiling, weights, operands[0].value) / total, row_max, jnp.log(total)


@_attend.defjvp
def _attend_jvp(tiling: Tiling, primals: PyTree, tangents: PyTree) -> tuple[Results, Results]:
    """Computes tangents whose transpose is flash attention's backward pass: five matmuls a tile."""
    if tiling.saves_weights(*primals):
        positions = Positions.of(*primals)
        return jax.jvp(lambda x: _attend_tile(tiling, positions, [x], None), primals, tangents)

    @partial(jax.checkpoint, prevent_cse=False)
    def tile_jvp(
        positions: Positions, operands: list[Operands], results: Results
    ) -> tuple[jax.Array, jax.Array]:
        (x, dx), (y, row_max, log_sum) = operands, results
        weights = materialize(jnp.exp(_compute_scores(tiling, positions, x) - row_max - log_sum))
        dscores = _query_key_matmul(tiling, dx.query, x.key) + _query_key_matmul(
            tiling, x.query, dx.key
        )
        dweights = weights * (dscores if dx.bias is None else dscores + dx.bias)
        dlog_sum = dweights.sum(-1, keepdims=True)
        dy = (
            _weight_value_matmul(tiling, dweights, x.value)
            + _weight_value_matmul(tiling, weights, dx.value)
            - dlog_sum * y
        )
        return dy, dlog_sum

    results = _attend(tiling, *primals)
    dy, dlog_sum = tiling.map(tile_jvp, [*primals, Operands(*tangents[0][:4])], results)
    return results, (dy, jnp.zeros_like(results[1]), dlog_sum)  # any offset gives the same weights


def _compute_scores(tiling: Tiling, positions: Positions, x: Operands) -> jax.Array:
    scores = _query_key_matmul(tiling, x.query, x.key)
    if x.bias is not None:
        scores += x.bias
    masks = [] if x.mask is None else [x.mask]
    if tiling.before is not None:
        masks.append(positions.keys >= positions.queries - tiling.before)
    if tiling.after is not None:
        masks.append(positions.keys <= positions.queries + tiling.after)
    if x.key_lengths is not None:
        masks.append(positions.keys < x.key_lengths)
    return jnp.where(reduce(jnp.logical_and, masks), scores, _MASKED) if masks else scores


def _query_key_matmul(tiling: Tiling, query: jax.Array, key: jax.Array) -> jax.Array:
    return _matmul("bghqd,bgkd->bghqk", tiling, query, key)


def _weight_value_matmul(tiling: Tiling, weights: jax.Array, value: jax.Array) -> jax.Array:
    return _matmul("bghqk,bgkd->bghqd", tiling, weights, value)


def _matmul(equation: str, tiling: Tiling, a: jax.Array, b: jax.Array) -> jax.Array:
    operands = a.astype(tiling.dtype), b[:, :, 0].astype(tiling.dtype)
    return jnp.einsum(equation, *operands, preferred_element_type=a.dtype)

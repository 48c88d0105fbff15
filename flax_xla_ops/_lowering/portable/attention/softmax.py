"""Attention on one tile, and its derivative, which computes long rows' weights again."""

from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flax_xla_ops._lowering.portable.attention.tiles import Operands, Places, Tiling
from flax_xla_ops._lowering.portable.fusion import materialize

MASKED = -0.7 * float(np.finfo("float32").max)
"""A hidden key's score, as in JAX."""

Results = tuple[jax.Array, jax.Array, jax.Array]
"""The output, each query's highest score, and the logarithm of its weights' sum relative to that.

Added up, a large score would round the logarithm away.
"""


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def attend(tiling: Tiling, operands: Operands) -> Results:
    return tiling.map(partial(_tile, tiling), [operands], None)


def _tile(tiling: Tiling, places: Places, operands: list[Operands], _: None) -> Results:
    scores = _scores(tiling, places, *operands)
    highest = lax.stop_gradient(scores).max(-1, keepdims=True)
    weights = materialize(jnp.exp(scores - highest))
    total = weights.sum(-1, keepdims=True)
    return _mixed(tiling, weights, operands[0].value) / total, highest, jnp.log(total)


@attend.defjvp
def _attend_jvp(tiling: Tiling, primals: Any, tangents: Any) -> tuple[Results, Results]:
    """Its transpose is flash attention's backward pass: five products for each tile."""
    if tiling.keeps_weights(*primals):
        whole = Places.of(*primals)
        return jax.jvp(lambda x: _tile(tiling, whole, [x], None), primals, tangents)

    @partial(jax.checkpoint, prevent_cse=False)
    def tile(places: Places, operands: list[Operands], results: Results) -> Any:
        (x, dx), (y, highest, log_sum) = operands, results
        weights = materialize(jnp.exp(_scores(tiling, places, x) - highest - log_sum))
        dscores = _paired(tiling, dx.query, x.key) + _paired(tiling, x.query, dx.key)
        moved = weights * (dscores if dx.bias is None else dscores + dx.bias)
        dlog_sum = moved.sum(-1, keepdims=True)
        dy = _mixed(tiling, moved, x.value) + _mixed(tiling, weights, dx.value) - dlog_sum * y
        return dy, dlog_sum

    results = attend(tiling, *primals)
    dy, dlog_sum = tiling.map(tile, [*primals, Operands(*tangents[0][:4])], results)
    return results, (dy, jnp.zeros_like(results[1]), dlog_sum)  # any offset gives the same weights


def _scores(tiling: Tiling, places: Places, x: Operands) -> jax.Array:
    scores = _paired(tiling, x.query, x.key)
    if x.bias is not None:
        scores += x.bias
    seen = [] if x.mask is None else [x.mask]
    if tiling.before is not None:
        seen.append(places.keys >= places.queries - tiling.before)
    if tiling.after is not None:
        seen.append(places.keys <= places.queries + tiling.after)
    if x.key_lengths is not None:
        seen.append(places.keys < x.key_lengths)
    return jnp.where(reduce(jnp.logical_and, seen), scores, MASKED) if seen else scores


def _paired(tiling: Tiling, query: jax.Array, key: jax.Array) -> jax.Array:
    return _product("bghqd,bgkd->bghqk", tiling, query, key)


def _mixed(tiling: Tiling, weights: jax.Array, value: jax.Array) -> jax.Array:
    return _product("bghqk,bgkd->bghqd", tiling, weights, value)


def _product(equation: str, tiling: Tiling, a: jax.Array, by_key: jax.Array) -> jax.Array:
    operands = a.astype(tiling.dtype), by_key[:, :, 0].astype(tiling.dtype)
    return jnp.einsum(equation, *operands, preferred_element_type=a.dtype)

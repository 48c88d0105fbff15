"""lax's sort and top-k primitives, lowered on the CPU through integer keys."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from flax_xla_ops._core.dtypes import widened
from flax_xla_ops._core.lowering import Lane
from flax_xla_ops._core.mesh import WHOLE, Split
from flax_xla_ops._core.twin import Twin
from flax_xla_ops.ops.sorting.order import (
    in_order,
    lax_order_key,
    reordered,
    stable_order,
    total_order_key,
)
from flax_xla_ops.ops.windows.axis import is_static

# XLA's partial sort of float32 beats a whole sort while it keeps at most one in this many.
_FEW = 16


def _sort(*arrays: jax.Array, dimension: int, num_keys: int, **_: Any) -> Any:
    lone_integers = len(arrays) == 1 and not jnp.issubdtype(arrays[0].dtype, jnp.floating)
    if lone_integers or any(map(jnp.iscomplexobj, arrays[:num_keys])):
        return lax.sort(arrays, dimension, num_keys=num_keys)

    def order(rows: list[jax.Array]) -> jax.Array:
        return stable_order([lax_order_key(x) for x in rows[:num_keys]])

    return reordered(arrays, dimension, order)


def _top_k(x: jax.Array, *, k: int, axis: int, split: Split, **_: Any) -> list[jax.Array]:
    rows = jnp.moveaxis(x, axis, -1)
    few = not is_static(k, rows.shape[-1]) or k * _FEW <= rows.shape[-1]
    # XLA cannot partition its partial sort, and would gather the whole batch for it.
    if few and widened(rows).dtype == jnp.float32 and split == WHOLE:
        indices = lax.top_k(widened(rows), k)[1]
    else:
        indices = stable_order([~total_order_key(rows)])[..., :k]
    return [jnp.moveaxis(y, -1, axis) for y in (in_order(rows, indices), indices)]


def _rows(*operands: Any, **params: Any) -> Iterator[Lane]:
    along = params.get("dimension", params.get("axis"))
    return ((dim,) * (len(operands) + 1) for dim in range(operands[0].ndim) if dim != along)


SORT = Twin(lax.sort_p, _sort, _rows)
TOP_K = Twin(lax.top_k_p, _top_k, _rows)

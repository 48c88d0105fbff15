"""Sorts through integer keys, for which XLA has a much faster path on the CPU."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from flax_xla_ops._core.dtypes import total_order_key, upcast
from flax_xla_ops._core.shapes import is_static
from flax_xla_ops._lowering.partitioning import UNPARTITIONED, AutoPartitioning

# XLA's partial sort of float32 beats a full sort while it keeps at most one in this many.
_PARTIAL_SORT_RATIO = 16


def sort_by_integer_keys(
    *arrays: jax.Array, dimension: int, num_keys: int, **_: Any
) -> Sequence[jax.Array]:
    """Computes ``lax.sort_p``, always stably."""
    is_already_fast = len(arrays) == 1 and not jnp.issubdtype(arrays[0].dtype, jnp.floating)
    if is_already_fast or any(map(jnp.iscomplexobj, arrays[:num_keys])):
        return lax.sort(arrays, dimension, num_keys=num_keys)

    def argsort(rows: list[jax.Array]) -> jax.Array:
        return _argsort_by_keys([_lax_order_key(x) for x in rows[:num_keys]])

    return permute_along(arrays, dimension, argsort)


def top_k_by_integer_keys(
    x: jax.Array, *, k: int, axis: int, partitioning: AutoPartitioning, **_: Any
) -> list[jax.Array]:
    """Computes ``lax.top_k_p``, and returns the values and their indices."""
    rows = jnp.moveaxis(x, axis, -1)
    keeps_few = not is_static(k, rows.shape[-1]) or k * _PARTIAL_SORT_RATIO <= rows.shape[-1]
    # XLA cannot partition its partial sort, and would all-gather the batch for it.
    if keeps_few and upcast(rows).dtype == jnp.float32 and partitioning == UNPARTITIONED:
        indices = lax.top_k(upcast(rows), k)[1]
    else:
        indices = _argsort_by_keys([~total_order_key(rows)])[..., :k]
    return [jnp.moveaxis(y, -1, axis) for y in (_take_along_last_dim(rows, indices), indices)]


def permute_along(
    arrays: Sequence[jax.Array], dimension: int, argsort: Callable[[list[jax.Array]], jax.Array]
) -> list[jax.Array]:
    """Permutes ``dimension`` of each array by ``argsort(arrays)``, which sees it moved last."""
    rows = [jnp.moveaxis(x, dimension, -1) for x in arrays]
    indices = argsort(rows)
    return [jnp.moveaxis(_take_along_last_dim(x, indices), -1, dimension) for x in rows]


def _lax_order_key(x: jax.Array) -> jax.Array:
    """Returns integers that sort as ``lax.sort`` does: the zeros tie, and all NaNs tie for last."""
    key = total_order_key(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return key
    return jnp.where(x != x, jnp.iinfo(key.dtype).max, jnp.where(x == 0, 0, key))


def _argsort_by_keys(keys: Sequence[jax.Array]) -> jax.Array:
    """Returns the indices that stably sort signed integers, the first key most significant.

    Its 64-bit arithmetic survives no transformation, so it is for lowerings only.
    """
    indices = _argsort(keys[-1])
    for key in reversed(keys[:-1]):
        indices = _take_along_last_dim(indices, _argsort(_take_along_last_dim(key, indices)))
    return indices


def _argsort(key: jax.Array) -> jax.Array:
    indices = lax.broadcasted_iota("int32", key.shape, key.ndim - 1)
    if key.dtype.itemsize > 4:
        return lax.sort_key_val(key, indices)[1]
    # XLA sorts one array of integers several times faster than two, so pack each key and index.
    with jax.enable_x64(True):
        return lax.sort(key.astype("int64") << 32 | indices.astype("int64")).astype("int32")


def _take_along_last_dim(x: jax.Array, indices: jax.Array) -> jax.Array:
    """Computes ``jnp.take_along_axis(x, indices, -1)`` for distinct indices that are in bounds."""
    if 0 in indices.shape:
        return x[..., : indices.shape[-1]]
    batch, last = tuple(range(x.ndim - 1)), (x.ndim - 1,)
    numbers = lax.GatherDimensionNumbers((), last, last, batch, batch)
    return lax.gather(
        x, indices[..., None], numbers, (1,) * x.ndim, unique_indices=True, mode="promise_in_bounds"
    )

"""Sorting through integer keys, for which XLA has a much faster path on the CPU."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from flax_xla_ops._core.dtypes import total_order_key, upcast
from flax_xla_ops._core.shapes import is_static
from flax_xla_ops._lowering.partitioning import UNPARTITIONED, AutoPartitioning


def lax_order_key(x: jax.Array) -> jax.Array:
    """As ``total_order_key``, but the zeros tie, and so do the NaNs, which come last."""
    key = total_order_key(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return key
    return jnp.where(x != x, jnp.iinfo(key.dtype).max, jnp.where(x == 0, 0, key))


def stable_order(keys: Sequence[jax.Array]) -> jax.Array:
    """The indices that sort the last dimension by these signed integers, the first foremost.

    Its 64-bit arithmetic survives no transformation, so it is for lowerings only.
    """
    order = _by_one_key(keys[-1])
    for key in reversed(keys[:-1]):
        order = take_in_order(order, _by_one_key(take_in_order(key, order)))
    return order


def _by_one_key(key: jax.Array) -> jax.Array:
    """XLA sorts one array of integers several times faster than two, so the index rides along."""
    indices = lax.broadcasted_iota("int32", key.shape, key.ndim - 1)
    if key.dtype.itemsize > 4:
        return lax.sort_key_val(key, indices)[1]
    with jax.enable_x64(True):
        return lax.sort(key.astype("int64") << 32 | indices.astype("int64")).astype("int32")


def take_in_order(x: jax.Array, order: jax.Array) -> jax.Array:
    """``x[order]`` along the last dimension, where ``order`` has no repeats."""
    rows = tuple(range(x.ndim - 1))
    numbers = lax.GatherDimensionNumbers((), (len(rows),), (len(rows),), rows, rows)
    if 0 in order.shape:
        return x[..., : order.shape[-1]]
    return lax.gather(
        x, order[..., None], numbers, (1,) * x.ndim, unique_indices=True, mode="promise_in_bounds"
    )


def permute_along(
    arrays: Sequence[jax.Array], dimension: int, order: Callable[[list[jax.Array]], jax.Array]
) -> list[jax.Array]:
    """Permutes ``dimension`` by ``order(arrays)``, which sees that dimension last."""
    rows = [jnp.moveaxis(x, dimension, -1) for x in arrays]
    indices = order(rows)
    return [jnp.moveaxis(take_in_order(x, indices), -1, dimension) for x in rows]


# XLA's partial sort of float32 beats a whole sort while it keeps at most one in this many.
_FEW = 16


def sort_by_integer_keys(*arrays: jax.Array, dimension: int, num_keys: int, **_: Any) -> Any:
    lone_integers = len(arrays) == 1 and not jnp.issubdtype(arrays[0].dtype, jnp.floating)
    if lone_integers or any(map(jnp.iscomplexobj, arrays[:num_keys])):
        return lax.sort(arrays, dimension, num_keys=num_keys)

    def order(rows: list[jax.Array]) -> jax.Array:
        return stable_order([lax_order_key(x) for x in rows[:num_keys]])

    return permute_along(arrays, dimension, order)


def top_k_by_integer_keys(
    x: jax.Array, *, k: int, axis: int, partitioning: AutoPartitioning, **_: Any
) -> list[jax.Array]:
    rows = jnp.moveaxis(x, axis, -1)
    few = not is_static(k, rows.shape[-1]) or k * _FEW <= rows.shape[-1]
    # XLA cannot partition its partial sort, and would gather the whole batch for it.
    if few and upcast(rows).dtype == jnp.float32 and partitioning == UNPARTITIONED:
        indices = lax.top_k(upcast(rows), k)[1]
    else:
        indices = stable_order([~total_order_key(rows)])[..., :k]
    return [jnp.moveaxis(y, -1, axis) for y in (take_in_order(rows, indices), indices)]

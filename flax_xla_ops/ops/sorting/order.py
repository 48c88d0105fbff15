"""Integer keys for any ordered dtype, and the permutation that sorts them."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from flax_xla_ops._core.lowering import Lane
from flax_xla_ops._core.mesh import Split
from flax_xla_ops._core.primitive import def_leading_batch, define


def total_order_key(x: jax.Array) -> jax.Array:
    """Signed integers that order as ``x`` does, with -NaN < -inf < -0 < 0 < inf < NaN."""
    if jnp.issubdtype(x.dtype, jnp.floating):
        bits = lax.bitcast_convert_type(lax.stop_gradient(x), f"int{jnp.finfo(x.dtype).bits}")
        return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)
    if x.dtype.itemsize < 4:
        return x.astype("int32")
    if jnp.issubdtype(x.dtype, jnp.unsignedinteger):
        signed = lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
        return signed ^ jnp.iinfo(signed.dtype).min
    return x


def lax_order_key(x: jax.Array) -> jax.Array:
    """As ``total_order_key``, but the zeros tie, and so do the NaNs, which come last."""
    key = total_order_key(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return key
    return jnp.where(x != x, jnp.iinfo(key.dtype).max, jnp.where(x == 0, 0, key))


def stable_order(keys: Sequence[jax.Array]) -> jax.Array:
    """The indices that sort the last dimension by these signed integers, the first foremost."""
    order = _order_p.bind(keys[-1])
    for key in reversed(keys[:-1]):
        order = in_order(order, _order_p.bind(in_order(key, order)))
    return order


def in_order(x: jax.Array, order: jax.Array) -> jax.Array:
    """``x[order]`` along the last dimension, where ``order`` has no repeats."""
    rows = tuple(range(x.ndim - 1))
    numbers = lax.GatherDimensionNumbers((), (len(rows),), (len(rows),), rows, rows)
    if 0 in order.shape:
        return x[..., : order.shape[-1]]
    return lax.gather(
        x, order[..., None], numbers, (1,) * x.ndim, unique_indices=True, mode="promise_in_bounds"
    )


def _with_indices(key: jax.Array, *, split: Split) -> jax.Array:
    return lax.sort_key_val(key, lax.broadcasted_iota("int32", key.shape, key.ndim - 1))[1]


def _packed(key: jax.Array, *, split: Split) -> jax.Array:
    """XLA sorts one array of integers several times faster than two, so the index rides along."""
    if key.dtype.itemsize > 4:
        return _with_indices(key, split=split)
    with jax.enable_x64(True):
        indices = lax.broadcasted_iota("int64", key.shape, key.ndim - 1)
        return lax.sort(key.astype("int64") << 32 | indices).astype("int32")


def _rows(key: Any) -> Iterator[Lane]:
    return ((dim, dim) for dim in range(key.ndim - 1))


_order_p = define(
    "stable_order",
    result_type=lambda key: key.update(dtype=jnp.dtype("int32"), weak_type=False),
    algorithm=_packed,
    lanes=_rows,
    off_cpu=_with_indices,
)
def_leading_batch(_order_p)
ad.defjvp(_order_p, None)

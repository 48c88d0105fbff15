"""Integer keys for any ordered dtype, and the permutation that sorts them."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax


def total_order_key(x: jax.Array) -> jax.Array:
    """Signed integers that order as ``x`` does, with -NaN < -inf < -0 < 0 < inf < NaN."""
    if jnp.issubdtype(x.dtype, jnp.floating):
        bits = lax.bitcast_convert_type(lax.stop_gradient(x), f"int{jnp.finfo(x.dtype).bits}")
        if float(jnp.finfo(x.dtype).min) > 0:  # it has no sign bit
            return bits ^ jnp.iinfo(bits.dtype).min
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
    """The indices that sort the last dimension by these signed integers, the first foremost.

    Its 64-bit arithmetic survives no transformation, so it is for lowerings only.
    """
    order = _by_one_key(keys[-1])
    for key in reversed(keys[:-1]):
        order = in_order(order, _by_one_key(in_order(key, order)))
    return order


def _by_one_key(key: jax.Array) -> jax.Array:
    """XLA sorts one array of integers several times faster than two, so the index rides along."""
    indices = lax.broadcasted_iota("int32", key.shape, key.ndim - 1)
    if key.dtype.itemsize > 4:
        return lax.sort_key_val(key, indices)[1]
    with jax.enable_x64(True):
        return lax.sort(key.astype("int64") << 32 | indices.astype("int64")).astype("int32")


def in_order(x: jax.Array, order: jax.Array) -> jax.Array:
    """``x[order]`` along the last dimension, where ``order`` has no repeats."""
    rows = tuple(range(x.ndim - 1))
    numbers = lax.GatherDimensionNumbers((), (len(rows),), (len(rows),), rows, rows)
    if 0 in order.shape:
        return x[..., : order.shape[-1]]
    return lax.gather(
        x, order[..., None], numbers, (1,) * x.ndim, unique_indices=True, mode="promise_in_bounds"
    )


def reordered(
    arrays: Sequence[jax.Array], dimension: int, order: Callable[[list[jax.Array]], jax.Array]
) -> list[jax.Array]:
    """Permutes ``dimension`` by ``order(arrays)``, which sees that dimension last."""
    rows = [jnp.moveaxis(x, dimension, -1) for x in arrays]
    indices = order(rows)
    return [jnp.moveaxis(in_order(x, indices), -1, dimension) for x in rows]

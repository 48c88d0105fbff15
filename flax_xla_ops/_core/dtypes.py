"""Keeping sums over narrow floats in float32."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike


def is_low_precision(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize < 4


def upcast(x: jax.Array) -> jax.Array:
    """``x``, in float32 if it is a narrower float."""
    return x.astype(np.float32) if is_low_precision(x.dtype) else x


def gather_with_float32_grad(
    read: Callable[..., jax.Array], x: jax.Array, *where: Any
) -> jax.Array:
    """``read(x, *where)``, which copies elements of ``x``, with its gradient summed in float32."""
    if not is_low_precision(x.dtype):
        return read(x, *where)

    def through_float32(x: jax.Array, *where: Any) -> jax.Array:
        return read(upcast(x), *where).astype(x.dtype)

    def rule(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        return narrow(*primals), jax.jvp(through_float32, primals, tangents)[1]

    narrow = jax.custom_jvp(read)  # so the forward pass never widens the whole of x
    narrow.defjvp(rule)
    return narrow(x, *where)


def add_bias(y: jax.Array, bias: jax.Array | None) -> jax.Array:
    """``y + bias`` along the last dimensions, with the bias's gradient summed in float32."""
    if bias is None:
        return y
    total = upcast(y) + jax.lax.broadcast_to_rank(upcast(bias), y.ndim)
    return total.astype(jnp.result_type(y, bias))


def extreme_identity(dtype: np.dtype, largest: bool) -> np.ndarray:
    """The value that never wins, used as padding."""
    if jnp.issubdtype(dtype, jnp.floating):
        low, high = np.array([-np.inf, np.inf]).astype(dtype)
        if np.isnan(low):  # some 8-bit floats have no infinity
            low, high = jnp.finfo(dtype).min, jnp.finfo(dtype).max
    elif jnp.issubdtype(dtype, jnp.integer):
        low, high = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    else:
        low, high = False, True
    return np.array(low if largest else high, dtype)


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

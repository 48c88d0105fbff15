"""Accumulates low-precision floats in float32, orders any dtype, and unwraps random keys."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike


def is_low_precision(dtype: DTypeLike) -> bool:
    """Returns whether ``dtype`` is a float of fewer than 32 bits."""
    return jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize < 4


def upcast(x: jax.Array) -> jax.Array:
    """Converts a low-precision float to float32, and returns any other array unchanged."""
    return x.astype(np.float32) if is_low_precision(x.dtype) else x


def gather_with_float32_grad(
    gather: Callable[..., jax.Array], x: jax.Array, *indices: jax.Array
) -> jax.Array:
    """Returns ``gather(x, *indices)``, summing a low-precision gradient in float32.

    ``gather`` must only copy elements of ``x``.
    """
    if not is_low_precision(x.dtype):
        return gather(x, *indices)

    def gather_in_float32(x: jax.Array, *indices: jax.Array) -> jax.Array:
        return gather(upcast(x), *indices).astype(x.dtype)

    def jvp(
        primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        return custom_gather(*primals), jax.jvp(gather_in_float32, primals, tangents)[1]

    custom_gather = jax.custom_jvp(gather)  # so that the forward pass never upcasts all of x
    custom_gather.defjvp(jvp)
    return custom_gather(x, *indices)


def extreme_identity(dtype: np.dtype, largest: bool) -> np.ndarray:
    """Returns the identity of ``max`` if ``largest``, else that of ``min``, for use as padding."""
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
    """Returns signed integers that sort like ``x``, with -NaN < -inf < -0 < 0 < inf < NaN."""
    if jnp.issubdtype(x.dtype, jnp.floating):
        bits = lax.bitcast_convert_type(lax.stop_gradient(x), f"int{jnp.finfo(x.dtype).bits}")
        if float(jnp.finfo(x.dtype).min) > 0:  # the dtype has no sign bit
            return bits ^ jnp.iinfo(bits.dtype).min
        # Floats are sign and magnitude, so negative ones need their magnitude reversed.
        return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)
    if x.dtype.itemsize < 4:
        return x.astype("int32")
    if jnp.issubdtype(x.dtype, jnp.unsignedinteger):
        signed = lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
        return signed ^ jnp.iinfo(signed.dtype).min
    return x


def is_typed_key(x: jax.Array) -> bool:
    """Returns whether ``x`` holds random keys as ``jax.random.key`` makes them."""
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def unwrap_key(x: jax.Array) -> jax.Array:
    """Returns the raw bits of typed random keys, and any other array unchanged."""
    return jax.random.key_data(x) if is_typed_key(x) else x

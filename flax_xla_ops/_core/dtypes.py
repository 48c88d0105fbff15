"""Keeping sums over narrow floats in float32."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


def is_narrow(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize < 4


def widened(x: jax.Array) -> jax.Array:
    """``x``, in float32 if it is a narrower float."""
    return x.astype(np.float32) if is_narrow(x.dtype) else x


def read_summing_wide(read: Callable[..., jax.Array], x: jax.Array, *where: Any) -> jax.Array:
    """``read(x, *where)``, which copies elements of ``x``, with its gradient summed in float32."""
    if not is_narrow(x.dtype):
        return read(x, *where)

    def through_float32(x: jax.Array, *where: Any) -> jax.Array:
        return read(widened(x), *where).astype(x.dtype)

    def rule(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        return narrow(*primals), jax.jvp(through_float32, primals, tangents)[1]

    narrow = jax.custom_jvp(read)  # so the forward pass never widens the whole of x
    narrow.defjvp(rule)
    return narrow(x, *where)


def add_bias(y: jax.Array, bias: jax.Array | None) -> jax.Array:
    """``y + bias`` along the last dimensions, with the bias's gradient summed in float32."""
    if bias is None:
        return y
    total = widened(y) + jax.lax.broadcast_to_rank(widened(bias), y.ndim)
    return total.astype(jnp.result_type(y, bias))

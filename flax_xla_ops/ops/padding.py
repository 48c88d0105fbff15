"""``lax.pad``, with gradients that hold for every padding and dtype."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from flax_xla_ops._core.dtypes import widened


def padded(x: jax.Array, value: jax.Array, edges: Sequence[tuple[int, int, int]]) -> jax.Array:
    """``lax.pad``, for a ``value`` that may be differentiated.

    lax takes that gradient as the difference of two sums over everything, which cancels.
    """
    y = lax.pad(x, jnp.zeros((), x.dtype), edges)
    real = lax.pad(jnp.ones(x.shape, bool), False, edges)
    return jnp.where(real, y, jnp.broadcast_to(widened(value), y.shape).astype(x.dtype))

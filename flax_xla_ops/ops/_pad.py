"""``lax.pad``, for a padding value that may be differentiated."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from flax_xla_ops._core.dtypes import upcast
from flax_xla_ops._core.meshes import auto_partition
from flax_xla_ops._core.specs import inherit_spec
from flax_xla_ops._core.windows import dilated_size

Edges = Sequence[tuple[int, int, int]]


def padded_shape(shape: Sequence[int], edges: Edges) -> tuple[int, ...]:
    pairs = zip(shape, edges, strict=True)
    return tuple(low + dilated_size(size, gap + 1) + high for size, (low, high, gap) in pairs)


def pad_then_crop(x: jax.Array, fill: ArrayLike, edges: Edges) -> jax.Array:
    """``lax.pad``. XLA aborts on a split dimension that one op both dilates and crops."""
    shape, most = padded_shape(x.shape, edges), jax.core.max_dim
    if 0 in shape:
        return jnp.zeros_like(x, shape=shape)
    starts = [most(-low, 0) for low, _, _ in edges]
    x = lax.pad(
        x, jnp.asarray(fill, x.dtype), [(most(a, 0), most(b, 0), gap) for a, b, gap in edges]
    )
    return lax.slice(x, starts, [start + size for start, size in zip(starts, shape, strict=True)])


@partial(jax.jit, static_argnums=2)
def pad(x: jax.Array, value: jax.Array, edges: Edges) -> jax.Array:
    """lax takes ``value``'s gradient as the difference of two sums, which cancels."""
    shape = padded_shape(x.shape, edges)

    def run(x: jax.Array, value: jax.Array) -> jax.Array:
        real = pad_then_crop(jnp.ones(x.shape, bool), False, edges)
        filled = jnp.broadcast_to(upcast(value), shape).astype(x.dtype)
        return jnp.where(real, pad_then_crop(x, 0, edges), filled)

    return auto_partition(run, (x, value), inherit_spec(jax.typeof(x), shape))

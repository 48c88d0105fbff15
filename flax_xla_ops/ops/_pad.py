"""``lax.pad``, made safe for sharded operands and for a differentiated padding value."""

from collections.abc import Sequence
from functools import partial
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from flax_xla_ops._core import compat
from flax_xla_ops._core.dtypes import upcast
from flax_xla_ops._core.meshes import auto_partition
from flax_xla_ops._core.specs import inherit_spec
from flax_xla_ops._core.types import Shape
from flax_xla_ops._core.windows import dilated_size

PaddingConfig: TypeAlias = Sequence[tuple[int, int, int]]
"""``(low, high, interior)`` for each dimension, as in ``lax.pad``."""


@partial(jax.jit, static_argnums=2)
def pad(x: jax.Array, value: jax.Array, config: PaddingConfig) -> jax.Array:
    """Computes ``lax.pad``, with an accurate gradient with respect to ``value``.

    lax computes that gradient as the difference of two sums, which cancels.
    """
    shape = padded_shape(x.shape, config)

    def run(x: jax.Array, value: jax.Array) -> jax.Array:
        is_data = pad_then_crop(jnp.ones(x.shape, bool), False, config)
        padding = jnp.broadcast_to(upcast(value), shape).astype(x.dtype)
        return jnp.where(is_data, pad_then_crop(x, 0, config), padding)

    return auto_partition(run, (x, value), inherit_spec(jax.typeof(x), shape))


def pad_then_crop(x: jax.Array, fill: ArrayLike, config: PaddingConfig) -> jax.Array:
    """Computes ``lax.pad``, applying any negative padding as a separate slice.

    XLA aborts on a sharded dimension that one op both dilates and crops.
    """
    shape = padded_shape(x.shape, config)
    if 0 in shape:
        return jnp.zeros_like(x, shape=shape)
    starts = [compat.max_dim(-low, 0) for low, _, _ in config]
    nonnegative = [
        (compat.max_dim(low, 0), compat.max_dim(high, 0), interior)
        for low, high, interior in config
    ]
    x = lax.pad(x, jnp.asarray(fill, x.dtype), nonnegative)
    return lax.slice(x, starts, [start + size for start, size in zip(starts, shape, strict=True)])


def padded_shape(shape: Sequence[int], config: PaddingConfig) -> Shape:
    return tuple(
        low + dilated_size(size, interior + 1) + high
        for size, (low, high, interior) in zip(shape, config, strict=True)
    )

"""Carries the masks that Keras attaches to arrays into per-shard code and back out."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import keras


@jax.tree_util.register_dataclass
@dataclass
class ExpandedMask:
    """A mask with trailing size-1 dimensions up to its array's rank, so that one spec fits both."""

    value: jax.Array
    added_dims: int = field(metadata={"static": True})

    def squeeze(self) -> jax.Array:
        """Returns the mask without the added dimensions."""
        return self.value[(..., *[0] * self.added_dims)]


def get_expanded_mask(x: jax.Array) -> ExpandedMask | None:
    """Returns the mask that is attached to ``x``, if there is one."""
    _, mask = _MaskAccessor()(x)
    if mask is None:
        return None
    return ExpandedMask(jnp.expand_dims(mask, range(mask.ndim, x.ndim)), x.ndim - mask.ndim)


def attach_mask(x: jax.Array, mask: jax.Array | None) -> jax.Array:
    """Returns ``x`` with ``mask`` attached, where the next layer will find it."""
    return x if mask is None else _MaskAccessor()(x, mask=mask)[0]


class _MaskAccessor(keras.Layer):
    """Returns its input and its mask. Keras has no other public way to read or attach a mask."""

    def __init__(self) -> None:
        super().__init__(name="mask", autocast=False)
        self.supports_masking = self.built = True

    def call(
        self, inputs: jax.Array, mask: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array | None]:
        return inputs, mask

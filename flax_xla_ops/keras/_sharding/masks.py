"""Carrying the masks that Keras attaches to arrays across a split or a join."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import keras


@jax.tree_util.register_dataclass
@dataclass
class Mask:
    """A mask, with dimensions of size 1 added up to its array's rank, so one spec fits both."""

    expanded: jax.Array
    added: int = field(metadata={"static": True})

    @classmethod
    def of(cls, x: jax.Array) -> "Mask | None":
        if (mask := _Carrier()(x)[1]) is None:
            return None
        return cls(jnp.expand_dims(mask, range(mask.ndim, x.ndim)), x.ndim - mask.ndim)

    @property
    def value(self) -> jax.Array:
        return self.expanded[(..., *[0] * self.added)]


def with_mask(x: jax.Array, mask: jax.Array | None) -> jax.Array:
    return x if mask is None else _Carrier()(x, mask=mask)[0]


class _Carrier(keras.Layer):
    """Calling a layer is the public way to read an array's mask, and to attach one."""

    def __init__(self) -> None:
        super().__init__(name="mask", autocast=False)
        self.supports_masking = self.built = True

    def call(self, inputs: jax.Array, mask: Any = None) -> tuple[jax.Array, Any]:
        return inputs, mask

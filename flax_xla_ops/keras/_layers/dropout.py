"""``Dropout``."""

from typing import Any

import keras

from flax_xla_ops._layers.random_keys import find_mask_axes, fold_in_axes
from flax_xla_ops.keras._layers.base import replaces_stock


@replaces_stock
class Dropout(keras.layers.Dropout):
    """``keras.layers.Dropout``, with the same masks on whole arrays.

    In per-shard code, masks differ along exactly the mesh axes that the input varies over. An axis
    that splits a dimension where ``noise_shape`` is 1 shares its mask.
    """

    def call(self, inputs: Any, training: bool = False) -> Any:
        if not training or self.rate in (0, 1) or not find_mask_axes(inputs):
            return super().call(inputs, training)
        given = inputs.shape if self.noise_shape is None else self.noise_shape
        sizes = (1,) * (inputs.ndim - len(given)) + tuple(given)
        shared = [] if self.noise_shape is None else [d for d, n in enumerate(sizes) if n == 1]
        # noise_shape describes the whole array, and this is one shard of it.
        local = [1 if dim in shared else size for dim, size in enumerate(inputs.shape)]
        key = fold_in_axes(self.seed_generator.next(), find_mask_axes(inputs, shared))
        return keras.random.dropout(inputs, self.rate, local, seed=key)

"""``Dropout``, with a different mask on each shard."""

import jax
import keras

from flax_xla_ops._core import compat
from flax_xla_ops._layers.random_keys import find_mask_axes, fold_in_axes
from flax_xla_ops.keras._registry import register_replacement


@register_replacement
class Dropout(keras.layers.Dropout):
    """Applies dropout, with stock's masks on full arrays and a different mask on each shard.

    In per-shard code, the mask varies over exactly the mesh axes that the input varies over, except
    for an axis that splits a dimension where ``noise_shape`` is 1.

    Args:
        *args: As in ``keras.layers.Dropout``.
        **kwargs: As in ``keras.layers.Dropout``.

    Examples:
        >>> from flax_xla_ops.keras import layers
        >>> y = layers.Dropout(0.5, seed=0)(jnp.ones(100), training=True)
        >>> sorted(set(y.tolist()))
        [0.0, 2.0]
    """

    def call(self, inputs: jax.Array, training: bool = False) -> jax.Array:
        """Returns ``inputs``, with random entries zeroed and the rest scaled up if ``training``."""
        if not training or self.rate in (0, 1) or not find_mask_axes(inputs):
            return super().call(inputs, training)
        # noise_shape describes the full array, so only its broadcast dimensions apply to a shard.
        broadcast_dims = []
        if self.noise_shape is not None:
            sizes = (1,) * (inputs.ndim - len(self.noise_shape)) + tuple(self.noise_shape)
            broadcast_dims = [dim for dim, size in enumerate(sizes) if size == 1]
        mask_shape = [1 if dim in broadcast_dims else n for dim, n in enumerate(inputs.shape)]
        key = fold_in_axes(compat.draw_seed(self), find_mask_axes(inputs, broadcast_dims))
        return keras.random.dropout(inputs, self.rate, mask_shape, seed=key)

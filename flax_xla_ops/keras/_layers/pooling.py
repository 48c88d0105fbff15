"""Max and average pooling."""

from typing import Any

import jax
import jax.numpy as jnp
import keras

from flax_xla_ops import ops
from flax_xla_ops.keras._layers.base import check_window, is_channels_first, replaces_stock


class _Pooling:
    def call(self: Any, inputs: Any) -> jax.Array:
        x = jnp.moveaxis(inputs, 1, -1) if is_channels_first(self) else inputs
        window = (self.pool_size, self.strides, self.padding.upper())
        if self.pool_mode == "max":
            y = ops.max_pool(x, *window)
        else:
            y = ops.avg_pool(x, *window, count_include_pad=self.padding == "valid")
            y = y.astype(jnp.result_type(x, float))
        y = jnp.moveaxis(y, -1, 1) if is_channels_first(self) else y
        check_window(self, inputs, y, self.pool_size, self.strides, None, self.padding)
        return y


@replaces_stock
class MaxPooling1D(_Pooling, keras.layers.MaxPooling1D):
    """``keras.layers.MaxPooling1D`` on ``ops.max_pool``."""


@replaces_stock
class MaxPooling2D(_Pooling, keras.layers.MaxPooling2D):
    """``keras.layers.MaxPooling2D`` on ``ops.max_pool``."""


@replaces_stock
class MaxPooling3D(_Pooling, keras.layers.MaxPooling3D):
    """``keras.layers.MaxPooling3D`` on ``ops.max_pool``."""


@replaces_stock
class AveragePooling1D(_Pooling, keras.layers.AveragePooling1D):
    """``keras.layers.AveragePooling1D`` on ``ops.avg_pool``."""


@replaces_stock
class AveragePooling2D(_Pooling, keras.layers.AveragePooling2D):
    """``keras.layers.AveragePooling2D`` on ``ops.avg_pool``."""


@replaces_stock
class AveragePooling3D(_Pooling, keras.layers.AveragePooling3D):
    """``keras.layers.AveragePooling3D`` on ``ops.avg_pool``."""

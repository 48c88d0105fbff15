"""The max and average pooling layers."""

import jax
import jax.numpy as jnp
import keras

from flax_xla_ops import ops
from flax_xla_ops._core import compat
from flax_xla_ops.keras._layers.data_format import check_layer_needs_no_halo, is_channels_first
from flax_xla_ops.keras._registry import register_replacement


class _PoolingMixin:
    def call(self: keras.Layer, inputs: jax.Array) -> jax.Array:
        """Returns the pooled ``inputs``. Unlike stock, it raises if no window fits in them."""
        x = jnp.moveaxis(inputs, 1, -1) if is_channels_first(self) else inputs
        window = (self.pool_size, self.strides, self.padding.upper())
        if compat.is_max_pooling(self):
            y = ops.max_pool(x, *window)
        else:
            y = ops.avg_pool(x, *window, count_include_pad=self.padding == "valid")
            y = y.astype(jnp.result_type(x, float))
        y = jnp.moveaxis(y, -1, 1) if is_channels_first(self) else y
        check_layer_needs_no_halo(self, inputs, y, self.pool_size, self.strides, None, self.padding)
        return y


@register_replacement
class MaxPooling1D(_PoolingMixin, keras.layers.MaxPooling1D):
    """Takes the maximum of each window of a sequence, with ``ops.max_pool``.

    Args:
        *args: As in ``keras.layers.MaxPooling1D``.
        **kwargs: As in ``keras.layers.MaxPooling1D``.

    Examples:
        >>> from flax_xla_ops.keras import layers
        >>> x = jnp.arange(4.0).reshape(1, 4, 1)
        >>> layers.MaxPooling1D(2)(x).ravel().tolist()
        [1.0, 3.0]
    """


@register_replacement
class MaxPooling2D(_PoolingMixin, keras.layers.MaxPooling2D):
    """Takes the maximum of each window of an image, with ``ops.max_pool``.

    Args:
        *args: As in ``keras.layers.MaxPooling2D``.
        **kwargs: As in ``keras.layers.MaxPooling2D``.

    Examples:
        >>> from flax_xla_ops.keras import layers
        >>> x = jnp.arange(8.0).reshape(1, 2, 4, 1)
        >>> layers.MaxPooling2D(2)(x).ravel().tolist()
        [5.0, 7.0]
    """


@register_replacement
class MaxPooling3D(_PoolingMixin, keras.layers.MaxPooling3D):
    """Takes the maximum of each window of a volume, with ``ops.max_pool``.

    Args:
        *args: As in ``keras.layers.MaxPooling3D``.
        **kwargs: As in ``keras.layers.MaxPooling3D``.

    Examples:
        >>> from flax_xla_ops.keras import layers
        >>> x = jnp.arange(16.0).reshape(1, 2, 2, 4, 1)
        >>> layers.MaxPooling3D(2)(x).ravel().tolist()
        [13.0, 15.0]
    """


@register_replacement
class AveragePooling1D(_PoolingMixin, keras.layers.AveragePooling1D):
    """Takes the mean of each window of a sequence, with ``ops.avg_pool``.

    Unlike stock, it sums low-precision inputs in float32.

    Args:
        *args: As in ``keras.layers.AveragePooling1D``.
        **kwargs: As in ``keras.layers.AveragePooling1D``.

    Examples:
        >>> from flax_xla_ops.keras import layers
        >>> x = jnp.arange(4.0).reshape(1, 4, 1)
        >>> layers.AveragePooling1D(2)(x).ravel().tolist()
        [0.5, 2.5]
    """


@register_replacement
class AveragePooling2D(_PoolingMixin, keras.layers.AveragePooling2D):
    """Takes the mean of each window of an image, with ``ops.avg_pool``.

    Unlike stock, it sums low-precision inputs in float32.

    Args:
        *args: As in ``keras.layers.AveragePooling2D``.
        **kwargs: As in ``keras.layers.AveragePooling2D``.

    Examples:
        >>> from flax_xla_ops.keras import layers
        >>> x = jnp.arange(8.0).reshape(1, 2, 4, 1)
        >>> layers.AveragePooling2D(2)(x).ravel().tolist()
        [2.5, 4.5]
    """


@register_replacement
class AveragePooling3D(_PoolingMixin, keras.layers.AveragePooling3D):
    """Takes the mean of each window of a volume, with ``ops.avg_pool``.

    Unlike stock, it sums low-precision inputs in float32.

    Args:
        *args: As in ``keras.layers.AveragePooling3D``.
        **kwargs: As in ``keras.layers.AveragePooling3D``.

    Examples:
        >>> from flax_xla_ops.keras import layers
        >>> x = jnp.arange(16.0).reshape(1, 2, 2, 4, 1)
        >>> layers.AveragePooling3D(2)(x).ravel().tolist()
        [6.5, 8.5]
    """

"""``Activation``, and the bias and activation that end the dense and convolution layers."""

from collections.abc import Callable

import jax
import keras

from flax_xla_ops import ops
from flax_xla_ops.keras._layers.data_format import is_channels_first
from flax_xla_ops.keras._registry import register_replacement
from flax_xla_ops.keras._variables import read_variable
from flax_xla_ops.ops._sums import add_bias


@register_replacement
class Activation(keras.layers.Activation):
    """Applies an activation function, and computes ``"gelu"`` with ``ops.gelu``.

    Args:
        *args: As in ``keras.layers.Activation``.
        **kwargs: As in ``keras.layers.Activation``.

    Examples:
        >>> from flax_xla_ops.keras import layers
        >>> y = layers.Activation("gelu")(jnp.array([-1.0, 1.0]))
        >>> print(f"{y[0]:.3f} {y[1]:.3f}")
        -0.159 0.841
    """

    def call(self, inputs: jax.Array) -> jax.Array:
        """Returns the activation of ``inputs``."""
        return _apply_activation(self.activation, inputs)


def apply_bias_and_activation(layer: keras.Layer, y: jax.Array) -> jax.Array:
    """Adds the layer's bias to ``y`` and applies its activation, if it has them."""
    if layer.bias is not None:
        bias = read_variable(layer.bias)
        if is_channels_first(layer):
            bias = bias.reshape(-1, *[1] * len(layer.kernel_size))
        y = add_bias(y, bias)
    return _apply_activation(layer.activation, y)


def _apply_activation(activation: Callable[..., jax.Array] | None, x: jax.Array) -> jax.Array:
    if activation is keras.activations.gelu:
        return ops.gelu(x, approximate=False)
    return x if activation is None else activation(x)

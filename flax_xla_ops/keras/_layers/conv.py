"""The plain, depthwise, separable and transposed convolutions."""

from typing import Any

import jax
import keras

from flax_xla_ops import ops
from flax_xla_ops._core.shapes import ceil_div
from flax_xla_ops._core.windows import dilated_size
from flax_xla_ops.keras._layers.base import (
    apply_bias_and_activation,
    array,
    check_window,
    is_channels_first,
    replaces_stock,
)


class _Plain:
    def convolution_op(self: Any, inputs: Any, kernel: Any) -> jax.Array:
        kernel = array(kernel)
        return _convolve(self, keras.ops.cast(inputs, kernel.dtype), kernel)

    def call(self: Any, inputs: Any) -> Any:
        return apply_bias_and_activation(self, self.convolution_op(inputs, self.kernel))


class _Depthwise:
    def call(self: Any, inputs: Any) -> Any:
        return apply_bias_and_activation(
            self, _convolve(self, inputs, _as_groups(array(self.kernel)))
        )


class _Separable:
    def call(self: Any, inputs: Any) -> Any:
        y = _convolve(self, inputs, _as_groups(array(self.depthwise_kernel)))
        pointwise, strides = array(self.pointwise_kernel), (1,) * self.rank
        y = ops.conv_general_dilated(y, pointwise, strides, "VALID", None, None, _layouts(self))
        return apply_bias_and_activation(self, y)


class _Transposed:
    def call(self: Any, inputs: Any) -> Any:
        y = ops.conv_transpose(
            inputs,
            array(self.kernel),
            self.strides,
            _transposed_padding(self),
            self.dilation_rate,
            _layouts(self),
            transpose_kernel=True,
        )
        window = (self.kernel_size, self.strides, self.dilation_rate, _transposed_padding(self))
        check_window(self, inputs, y, *window, transposed=True)
        return apply_bias_and_activation(self, y)


@replaces_stock
class Conv1D(_Plain, keras.layers.Conv1D):
    """``keras.layers.Conv1D`` on ``ops.conv_general_dilated``."""


@replaces_stock
class Conv2D(_Plain, keras.layers.Conv2D):
    """``keras.layers.Conv2D`` on ``ops.conv_general_dilated``.

    Examples:
        >>> from flax_xla_ops.keras import layers
        >>> layers.Conv2D(8, 3, padding="same", groups=4)(jnp.ones((2, 6, 6, 4))).shape
        (2, 6, 6, 8)
    """


@replaces_stock
class Conv3D(_Plain, keras.layers.Conv3D):
    """``keras.layers.Conv3D`` on ``ops.conv_general_dilated``."""


@replaces_stock
class DepthwiseConv1D(_Depthwise, keras.layers.DepthwiseConv1D):
    """``keras.layers.DepthwiseConv1D`` on ``ops.conv_general_dilated``."""


@replaces_stock
class DepthwiseConv2D(_Depthwise, keras.layers.DepthwiseConv2D):
    """``keras.layers.DepthwiseConv2D`` on ``ops.conv_general_dilated``."""


@replaces_stock
class SeparableConv1D(_Separable, keras.layers.SeparableConv1D):
    """``keras.layers.SeparableConv1D`` on ``ops.conv_general_dilated``."""


@replaces_stock
class SeparableConv2D(_Separable, keras.layers.SeparableConv2D):
    """``keras.layers.SeparableConv2D`` on ``ops.conv_general_dilated``."""


@replaces_stock
class Conv1DTranspose(_Transposed, keras.layers.Conv1DTranspose):
    """``keras.layers.Conv1DTranspose`` on ``ops.conv_transpose``."""


@replaces_stock
class Conv2DTranspose(_Transposed, keras.layers.Conv2DTranspose):
    """``keras.layers.Conv2DTranspose`` on ``ops.conv_transpose``."""


@replaces_stock
class Conv3DTranspose(_Transposed, keras.layers.Conv3DTranspose):
    """``keras.layers.Conv3DTranspose`` on ``ops.conv_transpose``."""


def _convolve(layer: Any, x: jax.Array, kernel: jax.Array) -> jax.Array:
    padding = layer.padding.upper()
    if padding == "CAUSAL":
        padding = [(dilated_size(kernel.shape[0], layer.dilation_rate[0]) - 1, 0)]
    channels = x.shape[1 if is_channels_first(layer) else -1]
    y = ops.conv_general_dilated(
        x,
        kernel,
        layer.strides,
        padding,
        rhs_dilation=layer.dilation_rate,
        dimension_numbers=_layouts(layer),
        feature_group_count=max(1, channels // kernel.shape[-2]),
    )
    check_window(layer, x, y, layer.kernel_size, layer.strides, layer.dilation_rate, padding)
    return y


def _as_groups(kernel: jax.Array) -> jax.Array:
    """``[*window, channels, multiplier]`` as the kernel of one group for each channel."""
    return kernel.reshape(*kernel.shape[:-2], 1, -1)


def _layouts(layer: Any) -> tuple[str, str, str]:
    spatial = "DHW"[-layer.rank :]
    data = f"NC{spatial}" if is_channels_first(layer) else f"N{spatial}C"
    return data, f"{spatial}IO", data


def _transposed_padding(layer: Any) -> Any:
    """Keras's ``output_padding`` sets the output's size, and "same" shares it between the ends."""
    if layer.output_padding is None:
        return layer.padding.upper()
    pairs = []
    spans = map(dilated_size, layer.kernel_size, layer.dilation_rate)
    for span, extra in zip(spans, layer.output_padding, strict=True):
        if layer.padding == "valid":
            pairs.append((span - 1, span - 1 + extra))
        else:
            total = 2 * ((span - 1) // 2) + extra
            low = min(ceil_div(total, 2), span - 1)
            pairs.append((low, total - low))
    return pairs

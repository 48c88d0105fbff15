"""The ordinary, depthwise, separable and transposed convolution layers."""

import jax
import keras

from flax_xla_ops import ops
from flax_xla_ops._core.shapes import ceil_div
from flax_xla_ops._core.windows import dilated_size
from flax_xla_ops.keras._layers.activation import apply_bias_and_activation
from flax_xla_ops.keras._layers.data_format import check_layer_needs_no_halo, is_channels_first
from flax_xla_ops.keras._registry import register_replacement
from flax_xla_ops.keras._variables import read_variable


class _ConvMixin:
    def convolution_op(self: keras.Layer, inputs: jax.Array, kernel: jax.Array) -> jax.Array:
        """Returns ``inputs`` convolved with ``kernel``, without the bias or activation."""
        kernel = read_variable(kernel)
        return _convolve(self, keras.ops.cast(inputs, kernel.dtype), kernel)

    def call(self: keras.Layer, inputs: jax.Array) -> jax.Array:
        """Returns the convolution of ``inputs``, after the bias and activation."""
        return apply_bias_and_activation(self, self.convolution_op(inputs, self.kernel))


@register_replacement
class Conv1D(_ConvMixin, keras.layers.Conv1D):
    """Convolves sequences with ``ops.conv_general_dilated``.

    Args:
        *args: As in ``keras.layers.Conv1D``.
        **kwargs: As in ``keras.layers.Conv1D``.

    Examples:
        >>> from flax_xla_ops.keras import layers
        >>> layers.Conv1D(8, 3, padding="causal")(jnp.ones((2, 6, 4))).shape
        (2, 6, 8)
    """


@register_replacement
class Conv2D(_ConvMixin, keras.layers.Conv2D):
    """Convolves images with ``ops.conv_general_dilated``.

    Args:
        *args: As in ``keras.layers.Conv2D``.
        **kwargs: As in ``keras.layers.Conv2D``.

    Examples:
        >>> from flax_xla_ops.keras import layers
        >>> layers.Conv2D(8, 3, padding="same", groups=4)(jnp.ones((2, 6, 6, 4))).shape
        (2, 6, 6, 8)
    """


@register_replacement
class Conv3D(_ConvMixin, keras.layers.Conv3D):
    """Convolves volumes with ``ops.conv_general_dilated``.

    Args:
        *args: As in ``keras.layers.Conv3D``.
        **kwargs: As in ``keras.layers.Conv3D``.

    Examples:
        >>> from flax_xla_ops.keras import layers
        >>> layers.Conv3D(8, 2, strides=2)(jnp.ones((1, 4, 4, 4, 2))).shape
        (1, 2, 2, 2, 8)
    """


class _DepthwiseConvMixin:
    def call(self: keras.Layer, inputs: jax.Array) -> jax.Array:
        """Returns the depthwise convolution of ``inputs``, after the bias and activation."""
        y = _convolve_depthwise(self, inputs, read_variable(self.kernel))
        return apply_bias_and_activation(self, y)


@register_replacement
class DepthwiseConv1D(_DepthwiseConvMixin, keras.layers.DepthwiseConv1D):
    """Convolves each channel of a sequence separately, with ``ops.conv_general_dilated``.

    Args:
        *args: As in ``keras.layers.DepthwiseConv1D``.
        **kwargs: As in ``keras.layers.DepthwiseConv1D``.

    Examples:
        >>> from flax_xla_ops.keras import layers
        >>> layers.DepthwiseConv1D(3, depth_multiplier=2)(jnp.ones((2, 6, 4))).shape
        (2, 4, 8)
    """


@register_replacement
class DepthwiseConv2D(_DepthwiseConvMixin, keras.layers.DepthwiseConv2D):
    """Convolves each channel of an image separately, with ``ops.conv_general_dilated``.

    Args:
        *args: As in ``keras.layers.DepthwiseConv2D``.
        **kwargs: As in ``keras.layers.DepthwiseConv2D``.

    Examples:
        >>> from flax_xla_ops.keras import layers
        >>> layers.DepthwiseConv2D(3)(jnp.ones((2, 6, 6, 4))).shape
        (2, 4, 4, 4)
    """


class _SeparableConvMixin:
    def call(self: keras.Layer, inputs: jax.Array) -> jax.Array:
        """Returns the separable convolution of ``inputs``, after the bias and activation."""
        y = _convolve_depthwise(self, inputs, read_variable(self.depthwise_kernel))
        y = ops.conv_general_dilated(
            y,
            read_variable(self.pointwise_kernel),
            (1,) * len(self.kernel_size),
            "VALID",
            dimension_numbers=_get_dimension_numbers(self),
        )
        return apply_bias_and_activation(self, y)


@register_replacement
class SeparableConv1D(_SeparableConvMixin, keras.layers.SeparableConv1D):
    """Convolves sequences depthwise and then pointwise, with ``ops.conv_general_dilated``.

    Args:
        *args: As in ``keras.layers.SeparableConv1D``.
        **kwargs: As in ``keras.layers.SeparableConv1D``.

    Examples:
        >>> from flax_xla_ops.keras import layers
        >>> layers.SeparableConv1D(8, 3)(jnp.ones((2, 6, 4))).shape
        (2, 4, 8)
    """


@register_replacement
class SeparableConv2D(_SeparableConvMixin, keras.layers.SeparableConv2D):
    """Convolves images depthwise and then pointwise, with ``ops.conv_general_dilated``.

    Args:
        *args: As in ``keras.layers.SeparableConv2D``.
        **kwargs: As in ``keras.layers.SeparableConv2D``.

    Examples:
        >>> from flax_xla_ops.keras import layers
        >>> layers.SeparableConv2D(8, 3)(jnp.ones((2, 6, 6, 4))).shape
        (2, 4, 4, 8)
    """


class _ConvTransposeMixin:
    def call(self: keras.Layer, inputs: jax.Array) -> jax.Array:
        """Returns the transposed convolution of ``inputs``, after the bias and activation."""
        padding = _get_transpose_padding(self)
        y = ops.conv_transpose(
            inputs,
            read_variable(self.kernel),
            self.strides,
            padding,
            self.dilation_rate,
            _get_dimension_numbers(self),
            transpose_kernel=True,
        )
        window = (self.kernel_size, self.strides, self.dilation_rate, padding)
        check_layer_needs_no_halo(self, inputs, y, *window, transposed=True)
        return apply_bias_and_activation(self, y)


@register_replacement
class Conv1DTranspose(_ConvTransposeMixin, keras.layers.Conv1DTranspose):
    """Applies a transposed convolution to sequences, with ``ops.conv_transpose``.

    Args:
        *args: As in ``keras.layers.Conv1DTranspose``.
        **kwargs: As in ``keras.layers.Conv1DTranspose``.

    Examples:
        >>> from flax_xla_ops.keras import layers
        >>> layers.Conv1DTranspose(8, 2, strides=2)(jnp.ones((1, 3, 4))).shape
        (1, 6, 8)
    """


@register_replacement
class Conv2DTranspose(_ConvTransposeMixin, keras.layers.Conv2DTranspose):
    """Applies a transposed convolution to images, with ``ops.conv_transpose``.

    Args:
        *args: As in ``keras.layers.Conv2DTranspose``.
        **kwargs: As in ``keras.layers.Conv2DTranspose``.

    Examples:
        >>> from flax_xla_ops.keras import layers
        >>> layers.Conv2DTranspose(8, 2, strides=2)(jnp.ones((1, 3, 3, 4))).shape
        (1, 6, 6, 8)
    """


@register_replacement
class Conv3DTranspose(_ConvTransposeMixin, keras.layers.Conv3DTranspose):
    """Applies a transposed convolution to volumes, with ``ops.conv_transpose``.

    Args:
        *args: As in ``keras.layers.Conv3DTranspose``.
        **kwargs: As in ``keras.layers.Conv3DTranspose``.

    Examples:
        >>> from flax_xla_ops.keras import layers
        >>> layers.Conv3DTranspose(8, 2, strides=2)(jnp.ones((1, 3, 3, 3, 4))).shape
        (1, 6, 6, 6, 8)
    """


def _convolve(layer: keras.Layer, x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Convolves with the layer's options. The kernel's shape gives the number of groups."""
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
        dimension_numbers=_get_dimension_numbers(layer),
        feature_group_count=max(1, channels // kernel.shape[-2]),
    )
    window = (layer.kernel_size, layer.strides, layer.dilation_rate, padding)
    check_layer_needs_no_halo(layer, x, y, *window)
    return y


def _convolve_depthwise(layer: keras.Layer, x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Convolves with a ``[*window, channels, multiplier]`` kernel, as one group per channel."""
    return _convolve(layer, x, kernel.reshape(*kernel.shape[:-2], 1, -1))


def _get_dimension_numbers(layer: keras.Layer) -> tuple[str, str, str]:
    spatial = "DHW"[-len(layer.kernel_size) :]
    data = f"NC{spatial}" if is_channels_first(layer) else f"N{spatial}C"
    return data, f"{spatial}IO", data


def _get_transpose_padding(layer: keras.Layer) -> str | list[tuple[int, int]]:
    """Translates the layer's ``padding`` and ``output_padding`` for ``ops.conv_transpose``.

    ``output_padding`` enlarges the output: at the high end for "valid", and at both for "same".
    """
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

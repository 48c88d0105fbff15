"""``Conv`` and ``ConvTranspose``."""

from typing import Any

from flax import linen

from flax_xla_ops import ops
from flax_xla_ops._layers import conv
from flax_xla_ops.linen._lifting import SplitParameters, takes_shards
from flax_xla_ops.linen._linear import call_summing_wide, default_hooks


class Conv(SplitParameters, linen.Conv):
    """``flax.linen.Conv`` on ``ops.conv_general_dilated``, with the same arguments.

    Examples:
        >>> from flax_xla_ops import linen
        >>> depthwise = linen.Conv(8, (3, 3), feature_group_count=8)
        >>> y, variables = depthwise.init_with_output(jax.random.key(0), jnp.ones((2, 16, 16, 8)))
        >>> y.shape
        (2, 16, 16, 8)
    """

    def __post_init__(self) -> None:
        default_hooks(self, conv_general_dilated=ops.conv_general_dilated)
        object.__setattr__(self, "padding", conv.parse_window(self))
        super().__post_init__()

    @linen.nowrap  # stock's method is the one that interceptors see
    @takes_shards
    def __call__(self, inputs: Any) -> Any:
        """Convolves ``[*batch, *spatial, features]``."""
        conv.check_inputs(self, inputs)
        conv.check_features(inputs.shape[-1], self.features, self.feature_group_count)
        y = call_summing_wide(self, "conv_general_dilated", super().__call__, inputs)
        conv.check_shards(self, inputs, y)
        return y


class ConvTranspose(SplitParameters, linen.ConvTranspose):
    """``flax.linen.ConvTranspose`` on ``ops.conv_transpose``, with the same arguments."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "padding", conv.parse_window(self, transposed=True))
        super().__post_init__()

    @linen.compact
    @takes_shards
    def __call__(self, inputs: Any) -> Any:
        """Upsamples ``[*batch, *spatial, features]``."""
        conv.check_inputs(self, inputs)
        features = (inputs.shape[-1], self.features)[:: -1 if self.transpose_kernel else 1]
        shape = (*conv.parse_kernel_size(self.kernel_size), *features)
        kernel, bias = self.param("kernel", self.kernel_init, shape, self.param_dtype), None
        if self.use_bias:
            bias = self.param("bias", self.bias_init, (self.features,), self.param_dtype)
        operands: Any = self.promote_dtype(
            inputs, conv.apply_kernel_mask(kernel, self.mask), bias, dtype=self.dtype
        )
        return conv.apply_conv_transpose(self, *operands)

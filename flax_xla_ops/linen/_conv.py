"""Convolution layers."""

from typing import Any

import jax
from flax import linen

from flax_xla_ops import ops
from flax_xla_ops._layers import conv
from flax_xla_ops.linen._lifting import ShardedParamsMixin, takes_shards
from flax_xla_ops.linen._stock import replace_hook, set_default_hooks


class Conv(ShardedParamsMixin, linen.Conv):
    """Applies a convolution, using ``ops.conv_general_dilated``.

    It has the arguments of ``flax.linen.Conv``. In per-shard code, it raises if
    a window crosses the edge of a shard without a halo exchange.

    Attributes:
        features: The number of output features.
        kernel_size: The kernel's size along each spatial dimension.

    Examples:
        >>> from flax_xla_ops import linen
        >>> depthwise = linen.Conv(8, (3, 3), feature_group_count=8)
        >>> y, variables = depthwise.init_with_output(jax.random.key(0), jnp.ones((2, 16, 16, 8)))
        >>> y.shape
        (2, 16, 16, 8)
    """

    def __post_init__(self) -> None:
        set_default_hooks(self, conv_general_dilated=ops.conv_general_dilated)
        object.__setattr__(self, "padding", conv.parse_window(self))
        super().__post_init__()

    @linen.nowrap  # stock's method is the one that interceptors see
    @takes_shards
    def __call__(self, inputs: jax.Array) -> jax.Array:
        """Maps ``[*batch, *spatial, in_features]`` to ``[*batch, *out_spatial, features]``."""
        conv.check_inputs(self, inputs)
        conv.check_features(inputs.shape[-1], self.features, self.feature_group_count)
        bias = conv.DeferredBias(self.promote_dtype)
        with replace_hook(self, "promote_dtype", bias):
            y = bias.add_to(super().__call__(inputs))
        conv.check_halo(self, inputs, y)
        return y


class ConvTranspose(ShardedParamsMixin, linen.ConvTranspose):
    """Applies a transposed convolution, using ``ops.conv_transpose``.

    It has the arguments of ``flax.linen.ConvTranspose``. In per-shard code, it raises if
    a window crosses the edge of a shard without a halo exchange.

    Attributes:
        features: The number of output features.
        kernel_size: The kernel's size along each spatial dimension.

    Examples:
        >>> from flax_xla_ops import linen
        >>> upsample = linen.ConvTranspose(4, (4, 4), (2, 2))
        >>> y, variables = upsample.init_with_output(jax.random.key(0), jnp.ones((2, 16, 16, 8)))
        >>> y.shape
        (2, 32, 32, 4)
    """

    def __post_init__(self) -> None:
        object.__setattr__(self, "padding", conv.parse_window(self, transposed=True))
        super().__post_init__()

    @linen.compact
    @takes_shards
    def __call__(self, inputs: jax.Array) -> jax.Array:
        """Maps ``[*batch, *spatial, in_features]`` to ``[*batch, *out_spatial, features]``."""
        conv.check_inputs(self, inputs)
        features = (inputs.shape[-1], self.features)
        if self.transpose_kernel:
            features = features[::-1]
        shape = (*conv.parse_kernel_size(self.kernel_size), *features)
        kernel = self.param("kernel", self.kernel_init, shape, self.param_dtype)
        bias = None
        if self.use_bias:
            bias = self.param("bias", self.bias_init, (self.features,), self.param_dtype)
        operands: Any = self.promote_dtype(
            inputs, conv.apply_kernel_mask(kernel, self.mask), bias, dtype=self.dtype
        )
        return conv.apply_conv_transpose(self, *operands)

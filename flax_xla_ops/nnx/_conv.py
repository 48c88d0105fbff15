"""Convolution layers."""

from collections.abc import Sequence
from functools import wraps
from typing import TYPE_CHECKING, Any

import jax
from flax import nnx

from flax_xla_ops import ops
from flax_xla_ops._core.types import OutSharding
from flax_xla_ops._layers import conv
from flax_xla_ops.nnx._stock import view_as
from flax_xla_ops.spmd._shards.per_shard import takes_shards


class Conv(nnx.Conv):
    """Applies a convolution, using ``ops.conv_general_dilated``.

    It has the arguments of ``flax.nnx.Conv``. In per-shard code, it raises if
    a window crosses the edge of a shard without a halo exchange.

    Args:
        in_features: The number of input features.
        out_features: The number of output features.
        kernel_size: The kernel's size along each spatial dimension.
        *args: As in ``flax.nnx.Conv``.
        **kwargs: As in ``flax.nnx.Conv``.

    Examples:
        >>> depthwise = nnx.Conv(8, 8, (3, 3), feature_group_count=8, rngs=nnx.Rngs(0))
        >>> depthwise(jnp.ones((2, 16, 16, 8))).shape
        (2, 16, 16, 8)
    """

    if not TYPE_CHECKING:  # editors show stock's signature

        @wraps(nnx.Conv.__init__)
        def __init__(
            self,
            in_features: int,
            out_features: int,
            kernel_size: int | Sequence[int],
            *args: Any,
            **kwargs: Any,
        ) -> None:
            conv.parse_kernel_size(kernel_size)
            conv.check_features(in_features, out_features, kwargs.get("feature_group_count", 1))
            kwargs.setdefault("conv_general_dilated", ops.conv_general_dilated)
            super().__init__(in_features, out_features, kernel_size, *args, **kwargs)
            self.padding = conv.parse_window(self)

    @takes_shards
    def __call__(self, inputs: jax.Array, out_sharding: OutSharding = None) -> jax.Array:
        """Maps ``[*batch, *spatial, in_features]`` to ``[*batch, *out_spatial, out_features]``."""
        conv.check_inputs(self, inputs, self.in_features)
        bias = conv.DeferredBias(self.promote_dtype)
        view = view_as(self, type(self), promote_dtype=bias)
        y = bias.add_to(nnx.Conv.__call__(view, inputs, out_sharding))
        conv.check_halo(self, inputs, y)
        return y


class ConvTranspose(nnx.ConvTranspose):
    """Applies a transposed convolution, using ``ops.conv_transpose``.

    It has the arguments of ``flax.nnx.ConvTranspose``. In per-shard code, it raises if
    a window crosses the edge of a shard without a halo exchange.

    Args:
        in_features: The number of input features.
        out_features: The number of output features.
        kernel_size: The kernel's size along each spatial dimension.
        *args: As in ``flax.nnx.ConvTranspose``.
        **kwargs: As in ``flax.nnx.ConvTranspose``.

    Examples:
        >>> upsample = nnx.ConvTranspose(8, 4, (4, 4), (2, 2), rngs=nnx.Rngs(0))
        >>> upsample(jnp.ones((2, 16, 16, 8))).shape
        (2, 32, 32, 4)
    """

    if not TYPE_CHECKING:  # editors show stock's signature

        @wraps(nnx.ConvTranspose.__init__)
        def __init__(
            self,
            in_features: int,
            out_features: int,
            kernel_size: int | Sequence[int],
            *args: Any,
            **kwargs: Any,
        ) -> None:
            conv.parse_kernel_size(kernel_size)
            conv.check_features(in_features, out_features)
            super().__init__(in_features, out_features, kernel_size, *args, **kwargs)
            self.padding = conv.parse_window(self, transposed=True)

    @takes_shards
    def __call__(self, inputs: jax.Array) -> jax.Array:
        """Maps ``[*batch, *spatial, in_features]`` to ``[*batch, *out_spatial, out_features]``."""
        conv.check_inputs(self, inputs, self.in_features)
        kernel = conv.apply_kernel_mask(self.kernel[...], self.mask)
        operands = (inputs, kernel, None if self.bias is None else self.bias[...])
        return conv.apply_conv_transpose(self, *self.promote_dtype(operands, dtype=self.dtype))

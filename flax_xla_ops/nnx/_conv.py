"""``Conv`` and ``ConvTranspose``."""

import math
from functools import wraps
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from flax import nnx

from flax_xla_ops import ops
from flax_xla_ops._core.arguments import integer, padding_pairs, per_axis
from flax_xla_ops.ops.conv.checks import check_divides
from flax_xla_ops.ops.windows.axis import PADDINGS
from flax_xla_ops.spmd.halos import check_needs_no_halo
from flax_xla_ops.spmd.mapping import takes_shards


class Conv(nnx.Conv):
    """``flax.nnx.Conv`` on ``ops.conv_general_dilated``, with the same arguments.

    Example:
        >>> depthwise = nnx.Conv(8, 8, (3, 3), feature_group_count=8, rngs=nnx.Rngs(0))
        >>> depthwise(jnp.ones((2, 16, 16, 8))).shape
        (2, 16, 16, 8)
    """

    if not TYPE_CHECKING:  # editors show stock's signature

        @wraps(nnx.Conv.__init__)
        def __init__(
            self, in_features: int, out_features: int, kernel_size: Any, *args: Any, **kwargs: Any
        ) -> None:
            groups = integer("feature_group_count", kwargs.get("feature_group_count", 1))
            _check_sizes(in_features, out_features, kernel_size, groups)
            kwargs.setdefault("conv_general_dilated", ops.conv_general_dilated)
            super().__init__(in_features, out_features, kernel_size, *args, **kwargs)
            paddings = (*PADDINGS, "CIRCULAR", "REFLECT", "CAUSAL")
            _check_window(self, paddings, "strides", "input_dilation", "kernel_dilation")

    @takes_shards
    def __call__(self, inputs: Any, out_sharding: Any = None) -> Any:
        """Convolves ``[*batch, *spatial, in_features]``."""
        _check_inputs(self, inputs)
        y = super().__call__(inputs, out_sharding)
        check_needs_no_halo(inputs, y, self.kernel_size, self.strides, self.kernel_dilation)
        return y


class ConvTranspose(nnx.ConvTranspose):
    """``flax.nnx.ConvTranspose`` on ``ops.conv_transpose``, with the same arguments.

    Example:
        >>> upsample = nnx.ConvTranspose(8, 4, (4, 4), (2, 2), rngs=nnx.Rngs(0))
        >>> upsample(jnp.ones((2, 16, 16, 8))).shape
        (2, 32, 32, 4)
    """

    if not TYPE_CHECKING:  # editors show stock's signature

        @wraps(nnx.ConvTranspose.__init__)
        def __init__(
            self, in_features: int, out_features: int, kernel_size: Any, *args: Any, **kwargs: Any
        ) -> None:
            _check_sizes(in_features, out_features, kernel_size)
            super().__init__(in_features, out_features, kernel_size, *args, **kwargs)
            _check_window(self, ("SAME", "VALID", "CIRCULAR"), "strides", "kernel_dilation")

    @takes_shards
    def __call__(self, inputs: Any) -> Any:
        """Upsamples ``[*batch, *spatial, in_features]``."""
        # Stock has no hook for its convolution, so this cannot defer to it.
        _check_inputs(self, inputs)
        kernel = self.kernel[...]
        if self.mask is not None:
            if self.mask.shape != kernel.shape:
                raise ValueError(
                    f"mask has shape {self.mask.shape}. Give it the kernel's, {kernel.shape}."
                )
            kernel = kernel * self.mask
        parameters = (inputs, kernel, None if self.bias is None else self.bias[...])
        x, kernel, bias = self.promote_dtype(parameters, dtype=self.dtype)

        batch = x.shape[: x.ndim + 1 - kernel.ndim]
        y = ops.conv_transpose(
            x.reshape(math.prod(batch), *x.shape[len(batch) :]),
            kernel,
            self.strides,
            self.padding,
            self.kernel_dilation,
            transpose_kernel=self.transpose_kernel,
            precision=self.precision,
            preferred_element_type=self.preferred_element_type,
        )
        y = y.reshape(*batch, *y.shape[1:])
        window = (self.kernel_size, self.strides, self.kernel_dilation)
        check_needs_no_halo(inputs, y, *window, transposed=True)
        return y if bias is None else y + jax.lax.broadcast_to_rank(bias, y.ndim)


def _check_sizes(in_features: int, out_features: int, kernel_size: Any, groups: int = 1) -> None:
    per_axis("kernel_size", kernel_size, np.size(kernel_size))
    for name, count in ("in_features", in_features), ("out_features", out_features):
        check_divides("feature_group_count", groups, name, integer(name, count, least=0))


def _check_window(layer: Conv | ConvTranspose, paddings: tuple[str, ...], *steps: str) -> None:
    rank = len(layer.kernel_size)
    if isinstance(checked := padding_pairs(layer.padding, rank, paddings), str):
        layer.padding = checked  # in the upper case that stock compares with
    for name in steps:
        per_axis(name, getattr(layer, name), rank)


def _check_inputs(layer: Conv | ConvTranspose, inputs: jax.Array) -> None:
    rank = len(layer.kernel_size)
    if inputs.ndim <= rank or inputs.shape[-1] != layer.in_features:
        raise ValueError(
            f"inputs has shape {inputs.shape}, but this layer has in_features="
            f"{layer.in_features} and kernel_size={layer.kernel_size}. Pass an array of shape "
            f"[*batch, {'size, ' * rank}{layer.in_features}], with the features last."
        )

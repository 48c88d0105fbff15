"""Argument checks for the convolution layers, and ``ConvTranspose``'s forward pass.

A ``layer`` is an NNX or a Linen module. Their options have the same names.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from flax_xla_ops import ops
from flax_xla_ops._core.arguments import (
    Padding,
    check_divides,
    parse_int,
    parse_padding,
    parse_per_dim,
)
from flax_xla_ops._core.types import Shape
from flax_xla_ops._core.windows import PADDINGS
from flax_xla_ops._layers.halo_check import check_needs_no_halo
from flax_xla_ops.ops._sums import add_bias

_CONV_PADDINGS = (*PADDINGS, "CIRCULAR", "REFLECT", "CAUSAL")
_CONV_TRANSPOSE_PADDINGS = ("SAME", "VALID", "CIRCULAR")


def parse_kernel_size(kernel_size: int | Sequence[int]) -> Shape:
    """Returns ``kernel_size`` as a tuple. As in stock, an integer means a 1-D kernel."""
    return parse_per_dim("kernel_size", kernel_size, np.size(kernel_size))


def check_features(in_features: int, out_features: int, groups: int = 1) -> None:
    """Raises unless both feature counts are multiples of ``groups``."""
    parse_int("feature_group_count", groups)
    for name, count in ("in_features", in_features), ("out_features", out_features):
        check_divides("feature_group_count", groups, name, parse_int(name, count, minimum=0))


def parse_window(layer: Any, *, transposed: bool = False) -> Padding:
    """Checks the layer's kernel size, strides, dilations and padding, and returns the padding.

    A named padding is returned in upper case, which stock's string comparisons expect.
    """
    rank = len(parse_kernel_size(layer.kernel_size))
    parse_per_dim("strides", layer.strides, rank)
    parse_per_dim("kernel_dilation", layer.kernel_dilation, rank)
    if not transposed:
        parse_per_dim("input_dilation", layer.input_dilation, rank)
    names = _CONV_TRANSPOSE_PADDINGS if transposed else _CONV_PADDINGS
    padding = parse_padding(layer.padding, rank, names)
    return padding if isinstance(padding, str) else layer.padding


def check_inputs(layer: Any, inputs: jax.Array, in_features: int | None = None) -> None:
    """Raises unless ``inputs`` is ``[*batch, *spatial, in_features]``."""
    window = parse_kernel_size(layer.kernel_size)
    if inputs.ndim <= len(window) or in_features not in (None, inputs.shape[-1]):
        features = "" if in_features is None else f"in_features={in_features} and "
        expected = f"[*batch, {'size, ' * len(window)}{in_features or 'features'}]"
        raise ValueError(
            f"inputs has shape {inputs.shape}, but this layer has {features}kernel_size={window}. "
            f"Pass an array of shape {expected}, with the features last."
        )


def check_halo(layer: Any, x: jax.Array, y: jax.Array, *, transposed: bool = False) -> None:
    """Raises if computing ``y`` from a shard ``x`` needed a neighbouring shard's rows."""
    window = parse_kernel_size(layer.kernel_size)
    check_needs_no_halo(
        x, y, window, layer.strides, layer.kernel_dilation, layer.padding, transposed=transposed
    )


class DeferredBias:
    """Wraps a layer's ``promote_dtype`` hook for one call, and takes the bias away from stock.

    Stock adds zeros instead. The bias's gradient is then summed by a kernel, in at least float32.
    """

    def __init__(self, promote_dtype: Callable[..., Sequence[Any]]) -> None:
        self._promote_dtype = promote_dtype
        self._bias: jax.Array | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        inputs, kernel, self._bias = self._promote_dtype(*args, **kwargs)
        zeros = None if self._bias is None else np.zeros(self._bias.shape, self._bias.dtype)
        return inputs, kernel, zeros

    def add_to(self, y: jax.Array) -> jax.Array:
        return add_bias(y, self._bias)


def apply_kernel_mask(kernel: jax.Array, mask: jax.Array | None) -> jax.Array:
    if mask is not None and mask.shape != kernel.shape:
        raise ValueError(f"mask has shape {mask.shape}. Give it the kernel's, {kernel.shape}.")
    return kernel if mask is None else kernel * mask


def apply_conv_transpose(
    layer: Any, x: jax.Array, kernel: jax.Array, bias: jax.Array | None
) -> jax.Array:
    """Runs ``ConvTranspose``'s forward pass, since stock has no hook for its convolution."""
    batch_shape = x.shape[: x.ndim + 1 - kernel.ndim]
    y = ops.conv_transpose(
        x.reshape(math.prod(batch_shape), *x.shape[len(batch_shape) :]),
        kernel,
        layer.strides,
        layer.padding,
        layer.kernel_dilation,
        transpose_kernel=layer.transpose_kernel,
        precision=layer.precision,
        preferred_element_type=layer.preferred_element_type,
    )
    y = y.reshape(*batch_shape, *y.shape[1:])
    check_halo(layer, x, y, transposed=True)
    return add_bias(y, bias)

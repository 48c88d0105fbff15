"""The convolution layers' checks, and the transposed one's forward pass."""

import math
from typing import Any

import jax
import numpy as np

from flax_xla_ops import ops
from flax_xla_ops._core.arguments import check_divides, parse_int, parse_padding, parse_per_dim
from flax_xla_ops._core.dtypes import add_bias
from flax_xla_ops._core.windows import PADDINGS
from flax_xla_ops._layers.halo_check import check_needs_no_halo


def parse_kernel_size(kernel_size: Any) -> tuple[int, ...]:
    return parse_per_dim("kernel_size", kernel_size, np.size(kernel_size))


def check_features(in_features: int, out_features: int, groups: int = 1) -> None:
    parse_int("feature_group_count", groups)
    for name, count in ("in_features", in_features), ("out_features", out_features):
        check_divides("feature_group_count", groups, name, parse_int(name, count, least=0))


def parse_window(layer: Any, *, transposed: bool = False) -> Any:
    """Checks the layer's window. Returns its padding, in the upper case that stock compares."""
    rank = len(parse_kernel_size(layer.kernel_size))
    for name in ("strides", "kernel_dilation", *["input_dilation"] * (not transposed)):
        parse_per_dim(name, getattr(layer, name), rank)
    names = (
        ("SAME", "VALID", "CIRCULAR")
        if transposed
        else (*PADDINGS, "CIRCULAR", "REFLECT", "CAUSAL")
    )
    checked = parse_padding(layer.padding, rank, names)
    return checked if isinstance(checked, str) else layer.padding


def check_inputs(layer: Any, inputs: jax.Array, in_features: int | None = None) -> None:
    window = parse_kernel_size(layer.kernel_size)
    if inputs.ndim <= len(window) or in_features not in (None, inputs.shape[-1]):
        features = "" if in_features is None else f"in_features={in_features} and "
        wanted = f"[*batch, {'size, ' * len(window)}{in_features or 'features'}]"
        raise ValueError(
            f"inputs has shape {inputs.shape}, but this layer has {features}kernel_size={window}. "
            f"Pass an array of shape {wanted}, with the features last."
        )


def check_shards(layer: Any, inputs: jax.Array, y: jax.Array, *, transposed: bool = False) -> None:
    window = (
        parse_kernel_size(layer.kernel_size),
        layer.strides,
        layer.kernel_dilation,
        layer.padding,
    )
    check_needs_no_halo(inputs, y, *window, transposed=transposed)


def apply_kernel_mask(kernel: jax.Array, mask: jax.Array | None) -> jax.Array:
    if mask is not None and mask.shape != kernel.shape:
        raise ValueError(f"mask has shape {mask.shape}. Give it the kernel's, {kernel.shape}.")
    return kernel if mask is None else kernel * mask


def apply_conv_transpose(
    layer: Any, x: jax.Array, kernel: jax.Array, bias: jax.Array | None
) -> jax.Array:
    """``ConvTranspose``, for whose convolution stock has no hook."""
    batch = x.shape[: x.ndim + 1 - kernel.ndim]
    y = ops.conv_transpose(
        x.reshape(math.prod(batch), *x.shape[len(batch) :]),
        kernel,
        layer.strides,
        layer.padding,
        layer.kernel_dilation,
        transpose_kernel=layer.transpose_kernel,
        precision=layer.precision,
        preferred_element_type=layer.preferred_element_type,
    )
    y = y.reshape(*batch, *y.shape[1:])
    check_shards(layer, x, y, transposed=True)
    return add_bias(y, bias)

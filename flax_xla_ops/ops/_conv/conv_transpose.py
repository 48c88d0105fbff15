"""``conv_transpose``, as a convolution of the dilated input."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from flax_xla_ops._core import compat
from flax_xla_ops._core.arguments import (
    Padding,
    PerDim,
    check_divides,
    parse_int,
    parse_padding,
    parse_per_dim,
    to_hashable,
)
from flax_xla_ops._core.shapes import ceil_div
from flax_xla_ops._core.types import OutSharding
from flax_xla_ops._core.windows import channels_last, dilated_size
from flax_xla_ops.ops._conv.checks import check_operands, parse_dimension_numbers
from flax_xla_ops.ops._conv.conv_general_dilated import conv_general_dilated


def conv_transpose(
    lhs: ArrayLike,
    rhs: ArrayLike,
    strides: PerDim,
    padding: Padding,
    rhs_dilation: PerDim = None,
    dimension_numbers: lax.ConvGeneralDilatedDimensionNumbers = None,
    transpose_kernel: bool = False,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    use_consistent_padding: bool = False,
    *,
    feature_group_count: int = 1,
    output_padding: PerDim = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """Computes ``lax.conv_transpose``, tuned for the CPU, with groups and output padding.

    Args:
        lhs: The input.
        rhs: The kernel.
        strides: How much each spatial dimension grows.
        padding: ``"SAME"``, ``"VALID"``, Flax's ``"CIRCULAR"``, or ``(low, high)`` for
            each spatial dimension.
        rhs_dilation: The spacing of the kernel's elements.
        dimension_numbers: The three layouts. The default is ``("NHWC", "HWIO", "NHWC")``.
        transpose_kernel: Whether ``rhs`` is the kernel of the forward convolution, so that
            the result is that convolution's input gradient.
        precision: As in ``conv_general_dilated``.
        preferred_element_type: The result's dtype, if not the operands'.
        use_consistent_padding: Whether ``(low, high)`` is the padding of the forward
            convolution, as in PyTorch. By default it pads the dilated input.
        feature_group_count: How many groups the features form.
        output_padding: Further outputs at the end of each spatial dimension.
        out_sharding: The result's sharding over Explicit mesh axes.

    Returns:
        The transposed convolution, in the third layout of ``dimension_numbers``.

    Raises:
        ValueError: If the arguments disagree, or ``"CIRCULAR"`` is given an ``output_padding``.
        TypeError: If the operands' dtypes differ, or a stride, padding or dilation is traced.

    Examples:
        >>> x, w = jnp.array([1.0, 2.0]).reshape(1, 2, 1), jnp.ones((2, 1, 1))
        >>> print(ops.conv_transpose(x, w, (2,), "SAME").ravel())
        [1. 1. 2. 2.]
    """
    window = (strides, padding, rhs_dilation, output_padding, dimension_numbers)
    return _conv_transpose(
        lhs,
        rhs,
        *to_hashable((*window, transpose_kernel, use_consistent_padding)),
        feature_group_count,
        to_hashable(precision),
        preferred_element_type,
        out_sharding,
    )


@partial(jax.jit, static_argnums=range(2, 13), inline=compat.INLINE_WHILE_TRACING)
def _conv_transpose(
    lhs: jax.Array,
    rhs: jax.Array,
    strides: PerDim,
    padding: Padding,
    rhs_dilation: PerDim,
    output_padding: PerDim,
    dimension_numbers: lax.ConvGeneralDilatedDimensionNumbers,
    transpose_kernel: bool,
    use_consistent_padding: bool,
    feature_group_count: int,
    precision: lax.PrecisionLike,
    preferred_element_type: DTypeLike | None,
    out_sharding: OutSharding,
) -> jax.Array:
    check_operands(lhs, rhs)
    rank = lhs.ndim - 2
    if dimension_numbers is None:
        dimension_numbers = channels_last(rank)
    numbers = parse_dimension_numbers(lhs, rhs, dimension_numbers)
    groups = parse_int("feature_group_count", feature_group_count)
    strides = parse_per_dim("strides", strides, rank)
    dilation = parse_per_dim("rhs_dilation", rhs_dilation, rank)
    extra = parse_per_dim("output_padding", output_padding, rank, minimum=0)
    padding = parse_padding(padding, rank, ("SAME", "VALID", "CIRCULAR"))
    if padding == "CIRCULAR" and any(extra):
        raise ValueError(
            f"output_padding is {output_padding!r}, but a 'CIRCULAR' output has no end. "
            "Leave it out."
        )

    pairs = []
    for d, stride in enumerate(strides):
        span = dilated_size(rhs.shape[numbers.rhs_spec[2 + d]], dilation[d])
        if isinstance(padding, str):
            low, high = _resolve_named_padding(padding, span, stride)
        else:
            low, high = (span - 1 - p if use_consistent_padding else p for p in padding[d])
        pairs.append((low, high + extra[d]))
    if transpose_kernel:
        rhs = _transpose_kernel(rhs, numbers, groups)
    y = conv_general_dilated(
        lhs,
        rhs,
        window_strides=(1,) * rank,
        padding=pairs,
        lhs_dilation=strides,
        rhs_dilation=dilation,
        dimension_numbers=numbers,
        feature_group_count=groups,
        precision=precision,
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
    )
    if padding == "CIRCULAR":
        for d, stride in enumerate(strides):
            period = lhs.shape[numbers.lhs_spec[2 + d]] * stride
            y = _wrap_around(y, numbers.out_spec[2 + d], period, round_up=not transpose_kernel)
    return y


def _resolve_named_padding(name: str, span: int, stride: int) -> tuple[int, int]:
    """Returns the padding of the dilated input. ``"CIRCULAR"`` is ``"VALID"``, wrapped later."""
    if name != "SAME":
        return span - 1, max(span, stride) - 1
    total = span + stride - 2
    low = min(span - 1, ceil_div(total, 2))
    return low, total - low


def _transpose_kernel(rhs: jax.Array, numbers: lax.ConvDimensionNumbers, groups: int) -> jax.Array:
    """Flips the window, and swaps inputs with outputs within each group."""
    features = numbers.rhs_spec[:2]
    rhs = lax.rev(rhs, numbers.rhs_spec[2:])
    check_divides("feature_group_count", groups, "input features", rhs.shape[features[0]])
    rhs = jnp.moveaxis(rhs, features, (0, 1))
    swapped = rhs.reshape(groups, len(rhs) // groups, *rhs.shape[1:]).swapaxes(1, 2)
    return jnp.moveaxis(lax.collapse(swapped, 0, 2), (0, 1), features)


def _wrap_around(y: jax.Array, dim: int, period: int, *, round_up: bool) -> jax.Array:
    """Adds what overhangs the central ``period`` positions back in on the other side."""
    overhang = y.shape[dim] - period
    # Flax centres on a ring of twice the period, which fixes the side of an odd overhang.
    before = (-overhang % (2 * period) + round_up) // 2
    widths = [(0, 0)] * y.ndim
    widths[dim] = (before, -(before + y.shape[dim]) % period)
    y = jnp.pad(y, widths)
    periods = y.reshape(*y.shape[:dim], y.shape[dim] // period, period, *y.shape[dim + 1 :])
    return periods.sum(dim)

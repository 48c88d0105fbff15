"""Convolutions, dot products and einsum."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from flax_xla_ops import ops
from flax_xla_ops._core.shapes import is_static
from flax_xla_ops._core.windows import dilated_size
from flax_xla_ops.xla._arguments import checks as check
from flax_xla_ops.xla._arguments.dimension_numbers import parse_conv_numbers, parse_dot_numbers
from flax_xla_ops.xla._arguments.dtypes import cast, contraction_dtypes
from flax_xla_ops.xla._arguments.errors import describe_in_errors
from flax_xla_ops.xla._arguments.precision import parse_precision
from flax_xla_ops.xla._arguments.types import (
    ConvNumbers,
    DotNumbers,
    PrecisionConfig,
    StaticInt,
    StaticIntMatrix,
    StaticInts,
)
from flax_xla_ops.xla._decorators import xla_op


@xla_op
def xla_conv(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: StaticInts,
    padding: StaticIntMatrix,
    lhs_dilation: StaticInts | None,
    rhs_dilation: StaticInts | None,
    feature_group_count: StaticInt,
    dimension_numbers: ConvNumbers,
    precision_config: PrecisionConfig,
    name: str | None = None,
) -> jax.Array:
    """Convolves ``lhs`` with the kernel ``rhs``, as ``ops.conv_general_dilated`` does.

    Args:
        lhs: The input, of rank 3 or more.
        rhs: The kernel, with the rank and dtype of ``lhs``.
        window_strides: One stride for each spatial dimension.
        padding: ``(low, high)`` for each spatial dimension. Negative padding crops.
        lhs_dilation: The input's dilation along each spatial dimension. Empty means ones.
        rhs_dilation: The kernel's dilation along each spatial dimension. Empty means ones.
        feature_group_count: The number of groups that the features are divided into.
        dimension_numbers: A ``ConvolutionDimensionNumbers`` proto, its bytes, or lax's form.
        precision_config: A ``PrecisionConfig`` proto, its bytes, or lax's ``precision``.
        name: An optional ``jax.named_scope`` for the op.

    Returns:
        The convolution, in the operands' dtype. It is empty if the kernel is longer than the
        padded input.

    Examples:
        >>> x, kernel = jnp.array([[[1, 2, 3, 4]]]), jnp.array([[[1, 10]]])
        >>> print(xla_conv(x, kernel, [1], [[0, 0]], [], [], 1, ("NCW", "OIW", "NCW"), b""))
        [[[21 32 43]]]
    """
    lhs, rhs = check.same_dtype({"lhs": lhs, "rhs": rhs}, "numbers")
    return _conv(
        lhs,
        rhs,
        window_strides=window_strides,
        padding=padding,
        lhs_dilation=lhs_dilation,
        rhs_dilation=rhs_dilation,
        feature_group_count=feature_group_count,
        batch_group_count=1,
        dimension_numbers=dimension_numbers,
        precision_config=precision_config,
    )


@xla_op
def xla_conv_v2(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: StaticInts,
    padding: StaticIntMatrix,
    lhs_dilation: StaticInts | None,
    rhs_dilation: StaticInts | None,
    feature_group_count: StaticInt,
    dimension_numbers: ConvNumbers,
    precision_config: PrecisionConfig,
    preferred_element_type: DTypeLike,
    batch_group_count: StaticInt = 1,
    name: str | None = None,
) -> jax.Array:
    """Convolves as ``xla_conv`` does, with batch groups and any operand and result dtypes.

    Args:
        lhs: The input, of rank 3 or more.
        rhs: The kernel, with the rank of ``lhs``. Its dtype may differ.
        window_strides: As in ``xla_conv``.
        padding: As in ``xla_conv``.
        lhs_dilation: As in ``xla_conv``.
        rhs_dilation: As in ``xla_conv``.
        feature_group_count: As in ``xla_conv``.
        dimension_numbers: As in ``xla_conv``.
        precision_config: As in ``xla_conv``.
        preferred_element_type: The result's dtype. It may have fewer bits than the operands',
            and integers then wrap.
        batch_group_count: The number of groups that the batch is divided into.
        name: An optional ``jax.named_scope`` for the op.

    Returns:
        The convolution, in ``preferred_element_type``.

    Examples:
        >>> x, kernel = jnp.array([[[100, 100]]], "int8"), jnp.array([[[1, 200]]], "uint8")
        >>> numbers = ("NCW", "OIW", "NCW")
        >>> print(xla_conv_v2(x, kernel, [1], [[0, 0]], [], [], 1, numbers, b"", "int32"))
        [[[20100]]]
    """
    conv = partial(
        _conv,
        window_strides=window_strides,
        padding=padding,
        lhs_dilation=lhs_dilation,
        rhs_dilation=rhs_dilation,
        feature_group_count=feature_group_count,
        batch_group_count=batch_group_count,
        dimension_numbers=dimension_numbers,
        precision_config=precision_config,
    )
    return _contract_mixed_dtypes(conv, lhs, rhs, preferred_element_type)


@xla_op
def xla_dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: DotNumbers,
    precision_config: PrecisionConfig,
    name: str | None = None,
) -> jax.Array:
    """Contracts two arrays, as ``lax.dot_general`` does.

    Args:
        lhs: An array.
        rhs: An array with the dtype of ``lhs``.
        dimension_numbers: A ``DotDimensionNumbers`` proto, its bytes, or lax's form. An empty
            proto gives the outer product.
        precision_config: A ``PrecisionConfig`` proto, its bytes, or lax's ``precision``.
        name: An optional ``jax.named_scope`` for the op.

    Returns:
        An array with the batch dimensions, then the free ones of ``lhs``, then those of ``rhs``.

    Examples:
        >>> print(xla_dot(jnp.array([1, 2]), jnp.array([3, 4]), b"", b""))
        [[3 4]
         [6 8]]
    """
    lhs, rhs = check.same_dtype({"lhs": lhs, "rhs": rhs}, "numbers")
    return _dot(lhs, rhs, dimension_numbers=dimension_numbers, precision_config=precision_config)


@xla_op
def xla_dot_v2(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: DotNumbers,
    precision_config: PrecisionConfig,
    preferred_element_type: DTypeLike,
    name: str | None = None,
) -> jax.Array:
    """Contracts two arrays as ``xla_dot`` does, with any operand and result dtypes.

    Args:
        lhs: An array.
        rhs: An array, whose dtype may differ from that of ``lhs``.
        dimension_numbers: As in ``xla_dot``.
        precision_config: As in ``xla_dot``.
        preferred_element_type: The result's dtype. It may have fewer bits than the operands',
            and integers then wrap.
        name: An optional ``jax.named_scope`` for the op.

    Returns:
        The contraction, in ``preferred_element_type``.

    Examples:
        >>> a, b = jnp.array([100, 100], "int8"), jnp.array([1, 200], "uint8")
        >>> print(xla_dot_v2(a, b, (([0], [0]), ([], [])), b"", "int32"))
        20100
    """
    dot = partial(_dot, dimension_numbers=dimension_numbers, precision_config=precision_config)
    return _contract_mixed_dtypes(dot, lhs, rhs, preferred_element_type)


@xla_op
def xla_einsum(a: ArrayLike, b: ArrayLike, equation: str, name: str | None = None) -> jax.Array:
    """Evaluates an Einstein summation of two operands, as ``ops.einsum`` does.

    Args:
        a: The first operand.
        b: The second operand, with the dtype of ``a``.
        equation: Subscripts such as ``"ab,bc->ac"``. They may repeat labels and use ``...``.
        name: An optional ``jax.named_scope`` for the op.

    Returns:
        An array with the dimensions that the equation's output names.

    Examples:
        >>> print(xla_einsum(jnp.array([[1, 2], [3, 4]]), jnp.array([1, 10]), "ab,b->a"))
        [21 43]
    """
    a, b = check.same_dtype({"a": a, "b": b}, "numbers")
    subscripts = equation.decode() if isinstance(equation, bytes) else equation
    if not isinstance(subscripts, str) or subscripts.count(",") != 1:
        raise ValueError(f"equation is {equation!r}. Pass one for two operands, like 'ab,bc->ac'.")
    with describe_in_errors(a=a, b=b, equation=subscripts):
        return ops.einsum(subscripts, a, b)


def _contract_mixed_dtypes(
    contract: Callable[[jax.Array, jax.Array, np.dtype], jax.Array],
    lhs: ArrayLike,
    rhs: ArrayLike,
    preferred_element_type: DTypeLike,
) -> jax.Array:
    """Calls ``contract(lhs, rhs, accumulator)`` in dtypes that lax accepts, then casts."""
    result_dtype = jax.dtypes.canonicalize_dtype(
        check.dtype("preferred_element_type", preferred_element_type, "numbers")
    )
    lhs, rhs = check.array("lhs", lhs, "numbers"), check.array("rhs", rhs, "numbers")
    if result_dtype.kind != "c" and (jnp.iscomplexobj(lhs) or jnp.iscomplexobj(rhs)):
        raise TypeError(f"preferred_element_type is {result_dtype}, but an operand is complex.")
    operand_dtype, accumulator = contraction_dtypes(lhs.dtype, rhs.dtype, result_dtype)
    result = contract(cast(lhs, operand_dtype), cast(rhs, operand_dtype), accumulator)
    return cast(result, result_dtype)


def _dot(
    lhs: jax.Array,
    rhs: jax.Array,
    accumulator: np.dtype | None = None,
    *,
    dimension_numbers: DotNumbers,
    precision_config: PrecisionConfig,
) -> jax.Array:
    numbers, precision = parse_dot_numbers(dimension_numbers), parse_precision(precision_config)
    with describe_in_errors(lhs=lhs, rhs=rhs, dimension_numbers=numbers):
        return ops.dot_general(lhs, rhs, numbers, precision, accumulator)


def _conv(
    lhs: jax.Array,
    rhs: jax.Array,
    accumulator: np.dtype | None = None,
    *,
    window_strides: StaticInts,
    padding: StaticIntMatrix,
    lhs_dilation: StaticInts | None,
    rhs_dilation: StaticInts | None,
    feature_group_count: StaticInt,
    batch_group_count: StaticInt,
    dimension_numbers: ConvNumbers,
    precision_config: PrecisionConfig,
) -> jax.Array:
    if lhs.ndim < 3 or lhs.ndim != rhs.ndim:
        raise ValueError(
            f"lhs has shape {lhs.shape} and rhs {rhs.shape}. Give them one rank, of at least 3."
        )
    spatial_rank = lhs.ndim - 2
    numbers = parse_conv_numbers(dimension_numbers, lhs.ndim)
    precision = parse_precision(precision_config)
    if isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        precision = lax.Precision.HIGHEST  # XLA has algorithms only for dots
    strides = check.constant("window_strides", window_strides, [spatial_rank], minimum=1)
    pads = check.constant("padding", padding, [spatial_rank, 2])
    dilations = (
        check.dilations("lhs_dilation", lhs_dilation, spatial_rank),
        check.dilations("rhs_dilation", rhs_dilation, spatial_rank),
    )
    group_counts = (
        check.constant("feature_group_count", feature_group_count, [], minimum=1),
        check.constant("batch_group_count", batch_group_count, [], minimum=1),
    )

    # ops rejects a kernel that is longer than the padded input, where lax gives the empty result.
    input_sizes = map(dilated_size, [lhs.shape[d] for d in numbers.lhs_spec[2:]], dilations[0])
    kernel_sizes = map(dilated_size, [rhs.shape[d] for d in numbers.rhs_spec[2:]], dilations[1])
    margins = [
        size + sum(pad) - kernel_size
        for size, pad, kernel_size in zip(input_sizes, pads, kernel_sizes, strict=True)
    ]
    library = lax if any(is_static(margin) and margin < 0 for margin in margins) else ops
    with describe_in_errors(lhs=lhs, rhs=rhs, dimension_numbers=numbers):
        return library.conv_general_dilated(
            lhs, rhs, strides, pads, *dilations, numbers, *group_counts, precision, accumulator
        )

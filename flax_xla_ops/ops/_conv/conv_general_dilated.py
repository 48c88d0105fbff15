"""``conv_general_dilated``: checks its arguments, then binds the convolution primitive."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from flax_xla_ops._core import compat
from flax_xla_ops._core.arguments import (
    Padding,
    PerDim,
    parse_int,
    parse_padding,
    parse_per_dim,
    to_hashable,
)
from flax_xla_ops._core.meshes import replicate_unplaced
from flax_xla_ops._core.specs import inherit_spec
from flax_xla_ops._core.types import OutSharding
from flax_xla_ops._core.windows import PADDINGS, check_window_fits, dilated_size, resolve_padding
from flax_xla_ops.ops._conv.checks import check_groups, check_operands, parse_dimension_numbers
from flax_xla_ops.ops._conv.primitive import CONV


def conv_general_dilated(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: lax.ConvGeneralDilatedDimensionNumbers = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """Computes ``lax.conv_general_dilated``, with tuned CPU code for it and its gradients.

    It works under every JAX transformation. On the CPU, low-precision floats accumulate in
    float32. On other platforms it compiles to lax's convolution.

    Args:
        lhs: The input.
        rhs: The kernel.
        window_strides: The step between windows along each spatial dimension.
        padding: ``"SAME"``, ``"SAME_LOWER"``, ``"VALID"``, or ``(low, high)`` for each
            spatial dimension. Negative padding crops.
        lhs_dilation: The spacing of the input's elements (a transposed convolution).
        rhs_dilation: The spacing of the kernel's elements (an atrous convolution).
        dimension_numbers: The three layouts. The default is ``("NCHW", "OIHW", "NCHW")``.
        feature_group_count: How many groups the features form.
        batch_group_count: How many groups the examples form.
        precision: ``"highest"`` also rules out Winograd's algorithm.
        preferred_element_type: The result's dtype, if not the operands'.
        out_sharding: The result's sharding over Explicit mesh axes.

    Returns:
        The convolution, in the third layout of ``dimension_numbers``.

    Raises:
        ValueError: If the arguments disagree, or the kernel is larger than the padded
            input, for which lax returns an empty array.
        TypeError: If the operands' dtypes differ, or a stride, padding or dilation is traced.

    Examples:
        >>> x, w = jnp.arange(4.0).reshape(1, 1, 4), jnp.ones((1, 1, 2))
        >>> print(ops.conv_general_dilated(x, w, (1,), "VALID"))
        [[[1. 3. 5.]]]
    """
    window = (window_strides, padding, lhs_dilation, rhs_dilation, dimension_numbers)
    return _conv(
        lhs,
        rhs,
        *to_hashable((*window, feature_group_count, batch_group_count, precision)),
        preferred_element_type,
        out_sharding,
    )


@partial(jax.jit, static_argnums=range(2, 12), inline=compat.INLINE_WHILE_TRACING)
def _conv(
    lhs: jax.Array,
    rhs: jax.Array,
    window_strides: PerDim,
    padding: Padding,
    lhs_dilation: PerDim,
    rhs_dilation: PerDim,
    dimension_numbers: lax.ConvGeneralDilatedDimensionNumbers,
    feature_group_count: int,
    batch_group_count: int,
    precision: lax.PrecisionLike,
    preferred_element_type: DTypeLike | None,
    out_sharding: OutSharding,
) -> jax.Array:
    """Checks and convolves under ``jit``, so eager calls trace each configuration only once."""
    check_operands(lhs, rhs)
    rank = lhs.ndim - 2
    numbers = parse_dimension_numbers(lhs, rhs, dimension_numbers)
    feature_group_count = parse_int("feature_group_count", feature_group_count)
    batch_group_count = parse_int("batch_group_count", batch_group_count)
    check_groups(lhs, rhs, numbers, feature_group_count, batch_group_count)
    strides = parse_per_dim("window_strides", window_strides, rank)
    lhs_dilation = parse_per_dim("lhs_dilation", lhs_dilation, rank)
    rhs_dilation = parse_per_dim("rhs_dilation", rhs_dilation, rank)
    padding = parse_padding(padding, rank, PADDINGS)
    if isinstance(padding, str) and any(step > 1 for step in lhs_dilation):
        raise ValueError(
            f"padding is {padding!r}, which has no meaning with lhs_dilation={lhs_dilation}. "
            "Pass (low, high) pairs, or use conv_transpose."
        )
    sizes = list(map(dilated_size, (lhs.shape[d] for d in numbers.lhs_spec[2:]), lhs_dilation))
    spans = list(map(dilated_size, (rhs.shape[d] for d in numbers.rhs_spec[2:]), rhs_dilation))
    check_window_fits("the kernel", sizes, spans, resolve_padding(padding, sizes, spans, strides))

    stock = partial(
        lax.conv_general_dilated,
        window_strides=strides,
        padding=padding,
        lhs_dilation=lhs_dilation,
        rhs_dilation=rhs_dilation,
        dimension_numbers=numbers,
        feature_group_count=feature_group_count,
        batch_group_count=batch_group_count,
        precision=precision,
        preferred_element_type=preferred_element_type,
    )
    if out_sharding is None:
        out_sharding = _infer_out_sharding(stock, lhs, rhs, numbers)
    return CONV.call(partial(stock, out_sharding=out_sharding), *replicate_unplaced(lhs, rhs))


def _infer_out_sharding(
    conv: Callable[..., jax.Array],
    lhs: jax.Array,
    rhs: jax.Array,
    numbers: lax.ConvDimensionNumbers,
) -> OutSharding:
    """Returns the input's sharding without the Explicit axes that do not divide the result.

    lax would refuse such a result. If there are no such axes it returns ``None``, and lax decides.
    """
    aval = jax.typeof(lhs)
    if not any(aval.sharding.spec[d] for d in numbers.lhs_spec[2:]):
        return None
    shape = jax.eval_shape(
        conv, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (lhs, rhs))
    ).shape
    lhs_dims = [numbers.lhs_spec[numbers.out_spec.index(d)] for d in range(lhs.ndim)]
    spec = inherit_spec(aval, shape, lhs_dims)
    if spec == jax.P(*(aval.sharding.spec[d] for d in lhs_dims)):
        return None
    return jax.NamedSharding(aval.sharding.mesh, spec)

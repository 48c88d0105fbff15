"""``conv_general_dilated``."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from flax_xla_ops._core.arguments import parse_int, parse_padding, parse_per_dim, to_hashable
from flax_xla_ops._core.meshes import replicate_unplaced
from flax_xla_ops._core.specs import inherit_spec
from flax_xla_ops._core.windows import PADDINGS, check_window_fits, dilated_size, resolve_padding
from flax_xla_ops.ops._conv import checks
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
    out_sharding: jax.NamedSharding | jax.P | None = None,
) -> jax.Array:
    """``lax.conv_general_dilated``, with tuned CPU code for it and its gradients.

    It works under every JAX transformation. On the CPU, narrow floats accumulate in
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

    Raises:
        ValueError: If the arguments disagree, or the kernel is larger than the padded
            input, for which lax returns an empty array.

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


@partial(jax.jit, static_argnums=range(2, 12))
def _conv(
    lhs: jax.Array,
    rhs: jax.Array,
    window_strides: Any,
    padding: Any,
    lhs_dilation: Any,
    rhs_dilation: Any,
    dimension_numbers: Any,
    feature_group_count: Any,
    batch_group_count: Any,
    precision: Any,
    dtype: Any,
    out_sharding: Any,
) -> jax.Array:
    """Jitted so that an eager call checks and traces each configuration only once."""
    checks.check_operands(lhs, rhs)
    rank = lhs.ndim - 2
    numbers = checks.parse_dimension_numbers(lhs, rhs, dimension_numbers)
    groups = (
        parse_int("feature_group_count", feature_group_count),
        parse_int("batch_group_count", batch_group_count),
    )
    checks.check_groups(lhs, rhs, numbers, *groups)
    strides = parse_per_dim("window_strides", window_strides, rank)
    holes = parse_per_dim("lhs_dilation", lhs_dilation, rank)
    dilation = parse_per_dim("rhs_dilation", rhs_dilation, rank)
    padding = parse_padding(padding, rank, PADDINGS)
    if isinstance(padding, str) and any(step > 1 for step in holes):
        raise ValueError(
            f"padding is {padding!r}, which has no meaning with lhs_dilation={holes}. "
            "Pass (low, high) pairs, or use conv_transpose."
        )
    sizes = list(map(dilated_size, (lhs.shape[d] for d in numbers.lhs_spec[2:]), holes))
    spans = list(map(dilated_size, (rhs.shape[d] for d in numbers.rhs_spec[2:]), dilation))
    check_window_fits("the kernel", sizes, spans, resolve_padding(padding, sizes, spans, strides))

    def stock(out_sharding: Any, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        geometry: Any = strides, padding, holes, dilation, numbers, *groups
        types: Any = precision, dtype, out_sharding
        return lax.conv_general_dilated(lhs, rhs, *geometry, *types)

    kind = jax.typeof(lhs)
    if out_sharding is None and any(kind.sharding.spec[d] for d in numbers.lhs_spec[2:]):
        # lax refuses a result that an Explicit axis no longer divides.
        plain = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (lhs, rhs))
        shape = jax.eval_shape(partial(stock, None), *plain).shape
        dims = [numbers.lhs_spec[numbers.out_spec.index(d)] for d in range(lhs.ndim)]
        spec = inherit_spec(kind, shape, dims)
        if spec != jax.P(*(kind.sharding.spec[d] for d in dims)):
            out_sharding = jax.NamedSharding(kind.sharding.mesh, spec)
    return CONV.call(partial(stock, out_sharding), *replicate_unplaced(lhs, rhs))

"""Convolutions, dot products and einsum."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from flax_xla_ops import ops
from flax_xla_ops._core.shapes import is_static
from flax_xla_ops._core.windows import dilated_size
from flax_xla_ops.xla._arguments import checks as check
from flax_xla_ops.xla._arguments.dimension_numbers import conv_numbers, dot_numbers, precision
from flax_xla_ops.xla._decorators import xla_op


class XlaBroadcastHelperOutput(NamedTuple):
    lhs_output: jax.Array
    rhs_output: jax.Array


@xla_op
def xla_conv(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Any,
    padding: Any,
    lhs_dilation: Any,
    rhs_dilation: Any,
    feature_group_count: Any,
    dimension_numbers: Any,
    precision_config: Any,
    name: str | None = None,
) -> jax.Array:
    """``ops.conv_general_dilated``. A kernel longer than the input gives an empty result.

    ``padding`` is ``[spatial, 2]`` and may be negative. An empty dilation means ones.
    """
    lhs, rhs = check.alike({"lhs": lhs, "rhs": rhs}, "numbers")
    geometry = window_strides, padding, lhs_dilation, rhs_dilation, feature_group_count, 1
    return _conv(*geometry, dimension_numbers, precision_config, lhs, rhs, None)


@xla_op
def xla_conv_v2(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Any,
    padding: Any,
    lhs_dilation: Any,
    rhs_dilation: Any,
    feature_group_count: Any,
    dimension_numbers: Any,
    precision_config: Any,
    preferred_element_type: DTypeLike,
    batch_group_count: Any = 1,
    name: str | None = None,
) -> jax.Array:
    """``xla_conv`` with batch groups, operands of different dtypes, and any result dtype."""
    geometry = window_strides, padding, lhs_dilation, rhs_dilation
    groups = feature_group_count, batch_group_count

    def conv(*operands: Any) -> jax.Array:
        return _conv(*geometry, *groups, dimension_numbers, precision_config, *operands)

    return _in_dtype(conv, lhs, rhs, preferred_element_type)


@xla_op
def xla_dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: Any,
    precision_config: Any,
    name: str | None = None,
) -> jax.Array:
    """``lax.dot_general``. Empty ``dimension_numbers`` give the outer product.

    Examples:
        >>> print(xla_dot(jnp.array([1, 2]), jnp.array([3, 4]), b"", b""))
        [[3 4]
         [6 8]]
    """
    lhs, rhs = check.alike({"lhs": lhs, "rhs": rhs}, "numbers")
    return _dot(dimension_numbers, precision_config, lhs, rhs, None)


@xla_op
def xla_dot_v2(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: Any,
    precision_config: Any,
    preferred_element_type: DTypeLike,
    name: str | None = None,
) -> jax.Array:
    """``xla_dot`` with operands of different dtypes, and any result dtype. Integers wrap."""

    def dot(*operands: Any) -> jax.Array:
        return _dot(dimension_numbers, precision_config, *operands)

    return _in_dtype(dot, lhs, rhs, preferred_element_type)


@xla_op
def xla_einsum(a: ArrayLike, b: ArrayLike, equation: str, name: str | None = None) -> jax.Array:
    """``ops.einsum`` of two operands."""
    a, b = check.alike({"a": a, "b": b}, "numbers")
    text = equation.decode() if isinstance(equation, bytes) else equation
    if not isinstance(text, str) or text.count(",") != 1:
        raise ValueError(f"equation is {equation!r}. Pass one for two operands, like 'ab,bc->ac'.")
    with check.fitting(a=a, b=b, equation=text):
        return ops.einsum(text, a, b)


@xla_op
def xla_broadcast_helper(
    lhs: ArrayLike, rhs: ArrayLike, broadcast_dims: Any, name: str | None = None
) -> XlaBroadcastHelperOutput:
    """Reshapes the operand of lower rank to the other's, so that the two broadcast.

    Its dimension ``i`` goes to ``broadcast_dims[i]``, and the others are 1. With an empty
    list, the ranks are equal or one operand is a scalar, and both come back unchanged.
    """
    lhs, rhs = check.alike({"lhs": lhs, "rhs": rhs})
    dims = check.constant("broadcast_dims", broadcast_dims, [None], least=0)
    low, high = (lhs, rhs) if lhs.ndim < rhs.ndim else (rhs, lhs)
    if not dims and low.ndim in (0, high.ndim):
        return XlaBroadcastHelperOutput(lhs, rhs)
    if len(dims) != low.ndim or list(dims) != sorted(set(dims)) or dims[-1] >= high.ndim:
        raise ValueError(
            f"broadcast_dims is {list(dims)}, but lhs and rhs have shapes {lhs.shape} and "
            f"{rhs.shape}. Pass {low.ndim} increasing dimensions below {high.ndim}."
        )
    raised = jnp.expand_dims(low, [dim for dim in range(high.ndim) if dim not in dims])
    with check.fitting(lhs=lhs, rhs=rhs, broadcast_dims=dims):
        jnp.broadcast_shapes(raised.shape, high.shape)
    return XlaBroadcastHelperOutput(*((raised, rhs) if lhs.ndim < rhs.ndim else (lhs, raised)))


def _in_dtype(contract: Callable[..., jax.Array], lhs: Any, rhs: Any, preferred: Any) -> jax.Array:
    """Calls ``contract(lhs, rhs, accumulator)`` in dtypes that lax takes and that lose nothing."""
    wanted = check.dtype_of("preferred_element_type", preferred, "numbers")
    wanted = jax.dtypes.canonicalize_dtype(wanted)
    lhs, rhs = check.array("lhs", lhs, "numbers"), check.array("rhs", rhs, "numbers")
    if wanted.kind != "c" and (jnp.iscomplexobj(lhs) or jnp.iscomplexobj(rhs)):
        raise TypeError(f"preferred_element_type is {wanted}, but an operand is complex.")
    common = _holding(lhs.dtype, rhs.dtype)
    total = _holding(common, wanted)
    # lax widens by itself only within one family of dtypes.
    families = jnp.floating, jnp.signedinteger, jnp.unsignedinteger
    if not any(jnp.issubdtype(common, f) and jnp.issubdtype(total, f) for f in families):
        common = total
    lhs, rhs = (check.cast_to(common, x) for x in (lhs, rhs))
    return check.cast_to(wanted, contract(lhs, rhs, total))


def _holding(a: np.dtype, b: np.dtype) -> np.dtype:
    """A dtype that holds both. Integers wrap alike in any dtype that is wide enough."""
    if a == b:
        return a
    if a.kind in "iu" and b.kind in "iu":
        both = jnp.promote_types(a, b)
        return jax.dtypes.canonicalize_dtype(both if both.kind in "iu" else np.int64)
    return jnp.result_type(*(x if x.itemsize > 2 else np.float32 for x in (a, b)), np.float32)


def _dot(numbers: Any, config: Any, lhs: jax.Array, rhs: jax.Array, total: Any) -> jax.Array:
    numbers, exactness = dot_numbers(numbers), precision(config)
    with check.fitting(lhs=lhs, rhs=rhs, dimension_numbers=numbers):
        return ops.dot_general(lhs, rhs, numbers, exactness, total)


def _conv(
    strides: Any,
    padding: Any,
    lhs_dilation: Any,
    dilation: Any,
    feature_groups: Any,
    batch_groups: Any,
    numbers: Any,
    config: Any,
    lhs: jax.Array,
    rhs: jax.Array,
    total: Any,
) -> jax.Array:
    if lhs.ndim < 3 or lhs.ndim != rhs.ndim:
        raise ValueError(
            f"lhs has shape {lhs.shape} and rhs {rhs.shape}. Give them one rank, of at least 3."
        )
    rank, numbers, exactness = lhs.ndim - 2, conv_numbers(numbers, lhs.ndim), precision(config)
    if isinstance(exactness, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        exactness = lax.Precision.HIGHEST  # XLA has algorithms only for dots
    strides = check.constant("window_strides", strides, [rank], least=1)
    padding = check.constant("padding", padding, [rank, 2])
    lhs_dilation = check.ones_if_empty("lhs_dilation", lhs_dilation, rank)
    dilation = check.ones_if_empty("rhs_dilation", dilation, rank)
    groups = (
        check.constant("feature_group_count", feature_groups, [], least=1),
        check.constant("batch_group_count", batch_groups, [], least=1),
    )

    # ops refuses a kernel that fits nowhere; lax gives the empty result.
    sizes = [
        dilated_size(lhs.shape[dim], n)
        for dim, n in zip(numbers.lhs_spec[2:], lhs_dilation, strict=True)
    ]
    spans = [
        dilated_size(rhs.shape[d], n) for d, n in zip(numbers.rhs_spec[2:], dilation, strict=True)
    ]
    rooms = [
        size + sum(ends) - span for size, ends, span in zip(sizes, padding, spans, strict=True)
    ]
    library = lax if any(is_static(room) and room < 0 for room in rooms) else ops
    with check.fitting(lhs=lhs, rhs=rhs, dimension_numbers=numbers):
        return library.conv_general_dilated(
            lhs, rhs, strides, padding, lhs_dilation, dilation, numbers, *groups, exactness, total
        )

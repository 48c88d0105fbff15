"""Explicit broadcasting between operands of different ranks."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from flax_xla_ops.xla._arguments import checks as check
from flax_xla_ops.xla._arguments.errors import describe_in_errors
from flax_xla_ops.xla._arguments.types import StaticInts
from flax_xla_ops.xla._decorators import xla_op


class XlaBroadcastHelperOutput(NamedTuple):
    """The two operands, in shapes that broadcast together."""

    lhs_output: jax.Array
    rhs_output: jax.Array


@xla_op
def xla_broadcast_helper(
    lhs: ArrayLike, rhs: ArrayLike, broadcast_dims: StaticInts, name: str | None = None
) -> XlaBroadcastHelperOutput:
    """Reshapes the operand of lower rank to the other's rank, so that the two broadcast.

    Args:
        lhs: An array.
        rhs: An array with the dtype of ``lhs``.
        broadcast_dims: Increasing dimensions. Dimension ``i`` of the lower-rank operand becomes
            ``broadcast_dims[i]``, and the others have size 1. If the ranks are equal or one operand
            is a scalar, an empty list leaves both unchanged.
        name: An optional ``jax.named_scope`` for the op.

    Returns:
        The named tuple ``(lhs_output, rhs_output)``. Neither is tiled.

    Examples:
        >>> lhs, rhs = xla_broadcast_helper(jnp.ones((2, 3, 4)), jnp.ones(3), [1])
        >>> lhs.shape, rhs.shape
        ((2, 3, 4), (1, 3, 1))
    """
    lhs, rhs = check.same_dtype({"lhs": lhs, "rhs": rhs})
    dims = check.constant("broadcast_dims", broadcast_dims, [None], minimum=0)
    low, high = (lhs, rhs) if lhs.ndim < rhs.ndim else (rhs, lhs)
    if not dims and low.ndim in (0, high.ndim):
        return XlaBroadcastHelperOutput(lhs, rhs)
    if len(dims) != low.ndim or list(dims) != sorted(set(dims)) or dims[-1] >= high.ndim:
        raise ValueError(
            f"broadcast_dims is {list(dims)}, but lhs and rhs have shapes {lhs.shape} and "
            f"{rhs.shape}. Pass {low.ndim} increasing dimensions below {high.ndim}."
        )
    expanded = jnp.expand_dims(low, [dim for dim in range(high.ndim) if dim not in dims])
    with describe_in_errors(lhs=lhs, rhs=rhs, broadcast_dims=dims):
        jnp.broadcast_shapes(expanded.shape, high.shape)
    if lhs.ndim < rhs.ndim:
        return XlaBroadcastHelperOutput(expanded, rhs)
    return XlaBroadcastHelperOutput(lhs, expanded)

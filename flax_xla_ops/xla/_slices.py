"""Dynamic slices and padding."""

import jax
from jax.typing import ArrayLike

from flax_xla_ops import ops
from flax_xla_ops._core.shapes import is_static
from flax_xla_ops.ops._pad import pad, padded_shape
from flax_xla_ops.xla._arguments import checks as check
from flax_xla_ops.xla._arguments.types import Indices, StaticInts
from flax_xla_ops.xla._decorators import xla_op


@xla_op
def xla_dynamic_slice(
    input: ArrayLike, start_indices: Indices, size_indices: StaticInts, name: str | None = None
) -> jax.Array:
    """Takes a slice at start indices that may be traced, as ``ops.dynamic_slice`` does.

    Args:
        input: An array.
        start_indices: One start for each dimension, clamped so that the slice fits. A negative
            start becomes 0, where lax would count from the end.
        size_indices: The slice's size along each dimension.
        name: An optional ``jax.named_scope`` for the op.

    Returns:
        The slice, of shape ``size_indices``.

    Examples:
        >>> print(xla_dynamic_slice(jnp.arange(5), [-2], [2]))
        [0 1]
    """
    x = check.array("input", input)
    sizes = check.constant("size_indices", size_indices, [x.ndim], minimum=0)
    check.fits_within(f"size_indices is {list(sizes)}", sizes, x.shape)
    starts = _check_starts("start_indices", start_indices, x)
    return ops.dynamic_slice(x, starts, sizes, allow_negative_indices=False)


@xla_op
def xla_dynamic_update_slice(
    input: ArrayLike, update: ArrayLike, indices: Indices, name: str | None = None
) -> jax.Array:
    """Overwrites a slice at start indices that may be traced, as ``ops.dynamic_update_slice`` does.

    Args:
        input: An array.
        update: The new values, with the rank and dtype of ``input``, and no larger than it.
        indices: One start for each dimension, clamped as in ``xla_dynamic_slice``.
        name: An optional ``jax.named_scope`` for the op.

    Returns:
        A copy of ``input`` that holds ``update``.

    Examples:
        >>> print(xla_dynamic_update_slice(jnp.arange(5), jnp.array([8, 9]), [4]))
        [0 1 2 8 9]
    """
    x, update = check.same_dtype({"input": input, "update": update})
    check.fits_within(f"update has shape {update.shape}", update.shape, x.shape)
    starts = _check_starts("indices", indices, x)
    return ops.dynamic_update_slice(x, update, starts, allow_negative_indices=False)


@xla_op
def xla_pad(
    input: ArrayLike,
    padding_value: ArrayLike,
    padding_low: StaticInts,
    padding_high: StaticInts,
    padding_interior: StaticInts,
    name: str | None = None,
) -> jax.Array:
    """Pads an array between its elements, and then at its edges, as ``lax.pad`` does.

    Args:
        input: An array.
        padding_value: A scalar with the dtype of ``input``.
        padding_low: The amount to add at the start of each dimension. A negative one crops.
        padding_high: The amount to add at the end of each dimension. A negative one crops.
        padding_interior: The amount to add between neighbouring elements of each dimension.
        name: An optional ``jax.named_scope`` for the op.

    Returns:
        The padded array.

    Examples:
        >>> print(xla_pad(jnp.array([1, 2, 3]), 0, [2], [-1], [1]))
        [0 0 1 0 2 0]
    """
    x, value = check.same_dtype({"input": input, "padding_value": padding_value})
    low = check.constant("padding_low", padding_low, [x.ndim])
    high = check.constant("padding_high", padding_high, [x.ndim])
    interior = check.constant("padding_interior", padding_interior, [x.ndim], minimum=0)
    padding_config = tuple(zip(low, high, interior, strict=True))
    shape = padded_shape(x.shape, padding_config)
    if any(is_static(size) and size < 0 for size in shape):
        raise ValueError(
            f"padding_low is {list(low)} and padding_high {list(high)}, which leave an input "
            f"of shape {x.shape} with shape {shape}. Crop less."
        )
    return pad(x, check.scalar("padding_value", value), padding_config)


def _check_starts(name: str, value: Indices, x: jax.Array) -> jax.Array:
    starts = check.indices(name, value)
    if starts.shape != (x.ndim,):
        raise ValueError(
            f"{name} has shape {starts.shape}, but input has shape {x.shape}. "
            f"Pass a vector of {x.ndim} integers."
        )
    return starts

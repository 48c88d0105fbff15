"""``dynamic_slice`` and ``dynamic_update_slice``, which stay cheap in loops and on meshes."""

from collections.abc import Sequence

import jax
from jax.typing import ArrayLike

from flax_xla_ops._core.arguments import to_hashable
from flax_xla_ops._lowering.portable.dynamic_slice import read_slice, write_slice


def dynamic_slice(
    operand: ArrayLike,
    start_indices: jax.Array | Sequence[ArrayLike],
    slice_sizes: Sequence[int],
    *,
    allow_negative_indices: bool | Sequence[bool] = True,
) -> jax.Array:
    """Returns a slice at traced start indices, which are clamped so that it fits.

    It differs from ``lax.dynamic_slice`` in three ways. In a loop that also updates the array,
    its gradient costs only as much as the slice. A clamped slice keeps its gradient under
    ``vmap``. Along a sharded dimension, only the slice is sent between devices.

    Args:
        operand: The array to slice.
        start_indices: One integer for each dimension.
        slice_sizes: The static size of the slice along each dimension.
        allow_negative_indices: Whether a negative start counts from the end. Pass one flag, or
            one for each dimension.

    Returns:
        An array of shape ``slice_sizes``.

    Examples:
        >>> x = jnp.arange(5)
        >>> print(ops.dynamic_slice(x, (1,), (2,)), ops.dynamic_slice(x, (9,), (2,)))
        [1 2] [3 4]
    """
    return read_slice(operand, start_indices, *to_hashable((slice_sizes, allow_negative_indices)))


def dynamic_update_slice(
    operand: ArrayLike,
    update: ArrayLike,
    start_indices: jax.Array | Sequence[ArrayLike],
    *,
    allow_negative_indices: bool | Sequence[bool] = True,
) -> jax.Array:
    """Returns ``operand`` with ``update`` written at traced start indices.

    It differs from ``lax.dynamic_update_slice`` in three ways. In a loop its gradient costs only
    as much as the update, whereas lax's copies the full array at each step. The update may
    overlap the array that it is written to. Along a sharded dimension, at most the update is
    sent between devices.

    Args:
        operand: The array to update.
        update: An array of the same rank and dtype, no larger along any dimension.
        start_indices: One integer for each dimension, clamped so that the update fits.
        allow_negative_indices: Whether a negative start counts from the end. Pass one flag, or
            one for each dimension.

    Returns:
        An array shaped like ``operand``.

    Examples:
        >>> x = jnp.arange(4)
        >>> print(ops.dynamic_update_slice(x, x[:-1], (1,)))
        [0 0 1 2]
    """
    return write_slice(operand, update, start_indices, to_hashable(allow_negative_indices))

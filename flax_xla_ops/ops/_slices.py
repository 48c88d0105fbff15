"""``dynamic_slice`` and ``dynamic_update_slice``."""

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
    """A slice at traced starts, which are clamped so that it fits, as in ``lax``.

    In a loop that also updates the array, its gradient costs as much as the slice. A clamped
    slice keeps its gradient under ``vmap``, where lax drops it. Along a sharded axis, only the
    slice moves between devices.
    """
    return read_slice(operand, start_indices, *to_hashable((slice_sizes, allow_negative_indices)))


def dynamic_update_slice(
    operand: ArrayLike,
    update: ArrayLike,
    start_indices: jax.Array | Sequence[ArrayLike],
    *,
    allow_negative_indices: bool | Sequence[bool] = True,
) -> jax.Array:
    """``operand``, with ``update`` written at ``start_indices``, as in ``lax``.

    Inside a loop its gradient costs as much as the update, where lax's copies the whole
    array at each step. The update may overlap the array that it is written to. Along a
    sharded axis, at most the update moves between devices.

    Examples:
        >>> x = jnp.arange(4)
        >>> print(ops.dynamic_update_slice(x, x[:-1], (1,)))
        [0 0 1 2]
    """
    return write_slice(operand, update, start_indices, to_hashable(allow_negative_indices))

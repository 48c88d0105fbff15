"""Appending to buffers that keep a write position for each row."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from flax_xla_ops._core.arguments import parse_per_dim
from flax_xla_ops._core.meshes import auto_partition, replicate_unplaced
from flax_xla_ops._core.types import Shape


class AppendResult(NamedTuple):
    buffers: list[jax.Array]
    position: jax.Array
    overflowed: jax.Array


def parse_buffer_shape(shape: Sequence[int], axis: int) -> tuple[Shape, int, Shape]:
    """Returns a buffer's checked shape, its non-negative axis, and the shape of its positions.

    Each index of the first dimension is a row, unless that dimension is ``axis``.
    """
    sizes = parse_per_dim("shape", shape, np.size(shape))
    if not isinstance(axis, int | np.integer) or not -len(sizes) <= axis < len(sizes):
        raise ValueError(f"axis is {axis!r}, but shape is {sizes}. Pass one of its dimensions.")
    dim = int(axis) % len(sizes)
    return sizes, dim, sizes[: min(dim, 1)]


def append(
    buffers: Sequence[jax.Array],
    position: jax.Array,
    updates: Sequence[ArrayLike],
    *,
    axis: int,
    lengths: ArrayLike | None = None,
    ring: bool = False,
) -> AppendResult:
    """Writes each update into its buffer at each row's ``position``, in place under ``jit``.

    Args:
        buffers: Arrays of equal length along ``axis``. Their leading dimensions are the rows.
        position: ``[*rows]``: how many entries have been appended to each row.
        updates: One for each buffer, and shaped like it except along ``axis``, where they share
            any one length. Each is cast to its buffer's dtype.
        axis: The dimension to append along. It is non-negative, and comes after the rows.
        lengths: ``[*rows]``: how many leading entries of the updates to append. The default is all.
        ring: Whether to wrap around to the start of a full buffer.

    Returns:
        The new buffers, the next positions, and which rows have overflowed. The writes of those
        rows are dropped.

    Raises:
        IndexError: If a row overflows, unless the positions are traced.
    """
    arrays = [jnp.asarray(x).astype(b.dtype) for x, b in zip(updates, buffers, strict=True)]
    count = _count_new_entries(buffers, arrays, axis)
    lengths = _parse_lengths(lengths, position.shape, count)
    result = _append(list(buffers), position, arrays, lengths, axis, ring)
    if not isinstance(result.overflowed, jax.core.Tracer) and result.overflowed.any():
        raise IndexError(
            f"This write needs {result.position.max()} entries, but the buffer holds "
            f"{buffers[0].shape[axis]}, so it would overflow. Make it longer, or pass ring=True."
        )
    return result


def fill_nan_rows(overflowed: jax.Array, x: jax.Array) -> jax.Array:
    """Returns ``x`` with NaN throughout the rows that overflowed. Integers are left unchanged."""
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return x
    return jnp.where(lax.expand_dims(overflowed, range(overflowed.ndim, x.ndim)), jnp.nan, x)


def _count_new_entries(
    buffers: Sequence[jax.Array], updates: Sequence[jax.Array], axis: int
) -> int:
    """Returns the updates' length along ``axis``, after checking their shapes."""
    count = updates[0].shape[axis] if axis < updates[0].ndim else 1
    for buffer, update in zip(buffers, updates, strict=True):
        if update.shape != (*buffer.shape[:axis], count, *buffer.shape[axis + 1 :]):
            raise ValueError(
                f"The update has shape {update.shape}, but its buffer has {buffer.shape}. "
                f"They may differ only along axis {axis}."
            )
    return count


def _parse_lengths(lengths: ArrayLike | None, rows: Shape, count: int) -> jax.Array:
    """Returns ``lengths``, checked to be from 0 to ``count``. ``_append`` clamps traced ones."""
    if not isinstance(lengths, jax.Array):
        lengths = np.asarray(count if lengths is None else lengths)
    if not jnp.issubdtype(lengths.dtype, jnp.integer) or lengths.shape not in ((), rows):
        raise ValueError(
            f"lengths is {lengths.dtype}{list(lengths.shape)}. Pass integers of shape {rows}."
        )
    if not isinstance(lengths, jax.core.Tracer) and not np.isin(lengths, range(count + 1)).all():
        raise ValueError(
            f"lengths is {lengths}, but each row has {count} entries. Pass 0 to {count}."
        )
    return jnp.asarray(lengths)


@partial(jax.jit, static_argnums=(4, 5))
def _append(
    buffers: list[jax.Array],
    position: jax.Array,
    updates: list[jax.Array],
    lengths: jax.Array,
    axis: int,
    ring: bool,
) -> AppendResult:
    capacity, count = buffers[0].shape[axis], updates[0].shape[axis]
    end = position + jnp.clip(lengths, 0, count).astype(position.dtype)
    overflowed = (end > capacity) & (not ring)
    indices = position[..., None] + jnp.arange(count)
    # An update longer than a ring buffer leaves only its last entries there.
    is_stored = (indices < end[..., None]) & (indices >= end[..., None] - capacity)
    is_stored &= ~overflowed[..., None]
    # A scatter drops what is out of range. Unlike a slice, it partitions along any dimension.
    slots = jnp.where(is_stored, indices % capacity, capacity + jnp.arange(count))

    def write(buffer: jax.Array, update: jax.Array, slots: jax.Array) -> jax.Array:
        if slots.ndim > 1:
            return jax.vmap(write)(buffer, update, slots)
        leading = (slice(None),) * (axis - position.ndim)
        return buffer.at[(*leading, slots)].set(update, mode="drop", unique_indices=True)

    new_buffers = [
        auto_partition(
            write, replicate_unplaced(buffer, update, slots), jax.typeof(buffer).sharding.spec
        )
        for buffer, update in zip(buffers, updates, strict=True)
    ]
    return AppendResult(new_buffers, end, overflowed)

"""Appending to buffers that keep a write position for each row."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from flax_xla_ops._core.arguments import parse_per_dim
from flax_xla_ops._core.manual_axes import varying_axes
from flax_xla_ops._core.meshes import auto_partition, replicate_unplaced
from flax_xla_ops._core.specs import count_shards, entry_axes
from flax_xla_ops.spmd._shards.context import get_shard_context


class Appended(NamedTuple):
    buffers: list[jax.Array]
    position: jax.Array
    overflowed: jax.Array


def parse_buffer_shape(shape: Any, axis: Any) -> tuple[tuple[int, ...], int, tuple[int, ...]]:
    """Checks a buffer's ``shape`` and ``axis``. Returns them, and the shape of its positions.

    Each index of the first dimension is a row, unless that dimension is the one written along.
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
) -> Appended:
    """Writes each update into its buffer at each row's ``position``, in place under ``jit``.

    Args:
        buffers: Arrays of one length along ``axis``. Their leading dimensions are the rows.
        position: ``[*rows]``: how many entries each row has been given.
        updates: As the buffers, but of any one length along ``axis``. They take their dtypes.
        axis: Not negative, and after the rows.
        lengths: ``[*rows]``: how many leading entries of the updates count. The default is all.
        ring: Go on at the start of a full buffer.

    Returns:
        The buffers, the next positions, and which rows have been given more than they can hold.
        The writes of those rows are dropped.

    Raises:
        IndexError: If a row overflows, unless the positions are traced.
    """
    arrays = [jnp.asarray(x).astype(b.dtype) for x, b in zip(updates, buffers, strict=True)]
    count = _entries(buffers, arrays, axis)
    counts = parse_lengths(lengths, position.shape, count)
    appended = _append(list(buffers), position, arrays, counts, axis, ring)
    if not isinstance(appended.overflowed, jax.core.Tracer) and appended.overflowed.any():
        raise IndexError(
            f"This write needs {appended.position.max()} entries, but the buffer holds "
            f"{buffers[0].shape[axis]}, so it would overflow. Make it longer, or pass ring=True."
        )
    return appended


def parse_lengths(lengths: ArrayLike | None, rows: tuple[int, ...], count: int) -> jax.Array:
    """How many of ``count`` entries count in each row. Traced lengths are clamped."""
    given = np.asarray(count) if lengths is None else lengths
    given = given if isinstance(given, jax.Array) else np.asarray(given)
    if not jnp.issubdtype(given.dtype, jnp.integer) or given.shape not in ((), rows):
        raise ValueError(
            f"lengths is {given.dtype}{list(given.shape)}. Pass integers of shape {rows}."
        )
    if not isinstance(given, jax.core.Tracer) and not np.isin(given, range(count + 1)).all():
        raise ValueError(
            f"lengths is {given}, but each row has {count} entries. Pass 0 to {count}."
        )
    return jnp.asarray(given)


def fill_nan_rows(overflowed: jax.Array, x: jax.Array) -> jax.Array:
    """``x``, with NaN throughout the rows that overflowed. Integers stay as they are."""
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return x
    return jnp.where(lax.expand_dims(overflowed, range(overflowed.ndim, x.ndim)), jnp.nan, x)


def _entries(buffers: Sequence[jax.Array], updates: Sequence[jax.Array], axis: int) -> int:
    count = updates[0].shape[axis] if axis < updates[0].ndim else 1
    for buffer, update in zip(buffers, updates, strict=True):
        if update.shape != (*buffer.shape[:axis], count, *buffer.shape[axis + 1 :]):
            raise ValueError(
                f"The update has shape {update.shape}, but its buffer has {buffer.shape}. "
                f"They may differ only along axis {axis}."
            )
    return count


@partial(jax.jit, static_argnums=(4, 5))
def _append(
    buffers: list[jax.Array],
    position: jax.Array,
    updates: list[jax.Array],
    lengths: jax.Array,
    axis: int,
    ring: bool,
) -> Appended:
    size, count = buffers[0].shape[axis], updates[0].shape[axis]
    end = position + jnp.clip(lengths, 0, count).astype(position.dtype)
    overflowed = (end > size) & (not ring)
    places = position[..., None] + jnp.arange(count)
    kept = (places < end[..., None]) & (places >= end[..., None] - size) & ~overflowed[..., None]
    # A scatter drops what is out of range. Unlike a slice it partitions along any dimension.
    slots = jnp.where(kept, places % size, size + jnp.arange(count))

    def write(buffer: jax.Array, update: jax.Array, slots: jax.Array) -> jax.Array:
        if slots.ndim > 1:
            return jax.vmap(write)(buffer, update, slots)
        before = (slice(None),) * (axis - position.ndim)
        return buffer.at[(*before, slots)].set(update, mode="drop", unique_indices=True)

    written = [
        auto_partition(
            write, replicate_unplaced(buffer, update, slots), jax.typeof(buffer).sharding.spec
        )
        for buffer, update in zip(buffers, updates, strict=True)
    ]
    return Appended(written, end, overflowed)


def check_sequence_unsharded(x: jax.Array, dim: int, spec: jax.P | None = None) -> None:
    if (context := get_shard_context()) is None:
        return
    split = [
        sharded_dim.axes
        for sharded_dim in context.sharded_dims_over(varying_axes(x))
        if sharded_dim.inner_dim_in(x) == dim
    ]
    split += map(entry_axes, tuple(spec or ())[dim : dim + 1])
    for axes in split:
        if count_shards(context.mesh, tuple(context.manual.intersection(axes))) > 1:
            raise ValueError(
                f"Dimension {dim} of shape {x.shape} is the sequence, and per-shard code splits it "
                f"over {axes}, so each device would see only its part. Leave that axis to XLA, "
                "with spmd.shard."
            )

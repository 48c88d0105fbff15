"""Reading the taps of an array that already holds its padding."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from flax_xla_ops._core.fusion import materialize
from flax_xla_ops._core.unrolling import unravel
from flax_xla_ops.ops.windows.axis import Axes, ceil_div, dilated


def take(x: jax.Array, dims: Sequence[int], runs: Sequence[tuple[Any, int, int]]) -> jax.Array:
    """Slices ``(start, count, step)`` from each of ``dims``; starts may be traced."""
    starts: list[Any] = [0] * x.ndim
    lengths, steps = list(x.shape), [1] * x.ndim
    for dim, (start, count, step) in zip(dims, runs, strict=True):
        starts[dim], lengths[dim], steps[dim] = start, dilated(count, step), step
    if not all(isinstance(start, int) for start in starts):
        typed = [np.int32(at) if isinstance(at, int) else at.astype("int32") for at in starts]
        x = lax.dynamic_slice(x, typed, lengths, allow_negative_indices=False)
        starts = [0] * x.ndim
    return lax.slice(x, starts, [a + b for a, b in zip(starts, lengths, strict=True)], steps)


def spatial_dims(x: jax.Array, axes: Axes) -> range:
    return range(x.ndim - 1 - len(axes), x.ndim - 1)


def tap_offsets(index: Any, axes: Axes) -> list[Any]:
    """The position in the window of tap ``index``, counted in row-major order."""
    return unravel(index, [axis.window for axis in axes])


def runs_at(offsets: Sequence[Any], axes: Axes) -> list[tuple[Any, int, int]]:
    """Where the tap at this position in the window lies along each axis, as ``take`` wants it."""
    return [
        (offset * axis.dilation - axis.low, axis.out, axis.stride)
        for offset, axis in zip(offsets, axes, strict=True)
    ]


def tap_runs(index: Any, axes: Axes) -> list[tuple[Any, int, int]]:
    return runs_at(tap_offsets(index, axes), axes)


def tap(x: jax.Array, index: Any, axes: Axes) -> jax.Array:
    """What every output reads at tap ``index``: ``[*batch, *out, channels]``."""
    return take(x, spatial_dims(x, axes), tap_runs(index, axes))


def as_strided(
    x: jax.Array, dim: int, start: int, sizes: Sequence[int], steps: Sequence[int]
) -> jax.Array:
    """Replaces ``dim`` by overlapping views, like NumPy's ``as_strided``.

    Copies of a row, cut again into rows that are ``step`` longer, each begin ``step``
    further on. XLA folds all of this into the indices of one vectorised copy, where
    a gather or a stack of slices takes two to five times as long.
    """
    x = lax.slice_in_dim(x, start, None, axis=dim)
    for depth, (size, step) in enumerate(zip(sizes, steps, strict=True)):
        before, length, after = x.shape[:dim], x.shape[dim], x.shape[dim + 1 :]
        rest = zip(sizes[depth + 1 :], steps[depth + 1 :], strict=True)
        needed = 1 + sum((count - 1) * gap for count, gap in rest)
        row = length + step
        copies = ceil_div(size * row, length)
        kept = [d + (d >= dim) for d in range(x.ndim)]
        x = lax.broadcast_in_dim(x, (*before, copies, length, *after), kept)
        x = lax.slice_in_dim(lax.collapse(x, dim, dim + 2), 0, size * row, axis=dim)
        x = lax.slice_in_dim(x.reshape(*before, size, row, *after), 0, needed, axis=dim + 1)
        dim += 1
    return lax.squeeze(x, [dim])


def flat_steps(axes: Axes) -> tuple[int, list[int], list[int]]:
    """In flattened space: the first tap's index, and the steps by output and by tap."""
    rows = [math.prod(a.size for a in axes[d + 1 :]) for d in range(len(axes))]
    pairs = list(zip(axes, rows, strict=True))
    return (
        sum(-axis.low * row for axis, row in pairs),
        [axis.stride * row for axis, row in pairs],
        [axis.dilation * row for axis, row in pairs],
    )


def patches(x: jax.Array, axes: Axes) -> jax.Array:
    """Every window, copied out: ``[*batch, *out, *window, channels]``."""
    first = spatial_dims(x, axes).start
    start, by_output, by_tap = flat_steps(axes)
    sizes = [*(axis.out for axis in axes), *(axis.window for axis in axes)]
    flat = lax.collapse(x, first, first + len(axes))
    return materialize(as_strided(flat, first, start, sizes, [*by_output, *by_tap]))

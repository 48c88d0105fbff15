"""Reading the taps of an array that already holds its padding."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from flax_xla_ops._core.shapes import ceil_div
from flax_xla_ops._core.windows import WindowDims, dilated_size, spatial_dims, tap_offsets
from flax_xla_ops._lowering.portable.fusion import materialize


def take(x: jax.Array, dims: Sequence[int], runs: Sequence[tuple[Any, int, int]]) -> jax.Array:
    """Slices ``(start, count, step)`` from each of ``dims``; starts may be traced."""
    starts: list[Any] = [0] * x.ndim
    lengths, steps = list(x.shape), [1] * x.ndim
    for dim, (start, count, step) in zip(dims, runs, strict=True):
        starts[dim], lengths[dim], steps[dim] = start, dilated_size(count, step), step
    if not all(isinstance(start, int) for start in starts):
        typed = [np.int32(at) if isinstance(at, int) else at.astype("int32") for at in starts]
        x = lax.dynamic_slice(x, typed, lengths, allow_negative_indices=False)
        starts = [0] * x.ndim
    return lax.slice(x, starts, [a + b for a, b in zip(starts, lengths, strict=True)], steps)


def runs_at(offsets: Sequence[Any], window_dims: WindowDims) -> list[tuple[Any, int, int]]:
    """Where the tap at this position in the window lies along each axis, as ``take`` wants it."""
    return [
        (offset * window_dim.dilation - window_dim.low, window_dim.out, window_dim.stride)
        for offset, window_dim in zip(offsets, window_dims, strict=True)
    ]


def tap_runs(index: Any, window_dims: WindowDims) -> list[tuple[Any, int, int]]:
    return runs_at(tap_offsets(index, window_dims), window_dims)


def tap(x: jax.Array, index: Any, window_dims: WindowDims) -> jax.Array:
    """What every output reads at tap ``index``: ``[*batch, *out, channels]``."""
    return take(x, spatial_dims(x, window_dims), tap_runs(index, window_dims))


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


def flat_steps(window_dims: WindowDims) -> tuple[int, list[int], list[int]]:
    """In flattened space: the first tap's index, and the steps by output and by tap."""
    rows = [math.prod(a.size for a in window_dims[d + 1 :]) for d in range(len(window_dims))]
    pairs = list(zip(window_dims, rows, strict=True))
    return (
        sum(-window_dim.low * row for window_dim, row in pairs),
        [window_dim.stride * row for window_dim, row in pairs],
        [window_dim.dilation * row for window_dim, row in pairs],
    )


def patches(x: jax.Array, window_dims: WindowDims) -> jax.Array:
    """Every window, copied out: ``[*batch, *out, *window, channels]``."""
    first = spatial_dims(x, window_dims).start
    start, by_output, by_tap = flat_steps(window_dims)
    sizes = [
        *(window_dim.out for window_dim in window_dims),
        *(window_dim.window for window_dim in window_dims),
    ]
    flat = lax.collapse(x, first, first + len(window_dims))
    return materialize(as_strided(flat, first, start, sizes, [*by_output, *by_tap]))

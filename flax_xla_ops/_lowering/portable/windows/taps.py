"""Reads the taps of sliding windows from an array that is already padded."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax import lax

from flax_xla_ops._core.shapes import Index, ceil_div
from flax_xla_ops._core.windows import WindowDims, dilated_size, spatial_dims, tap_offsets
from flax_xla_ops._lowering.portable.fusion import materialize

Slice: TypeAlias = tuple[Index, int, int]
"""``(start, count, step)`` along one dimension. The start may be traced."""


def read_tap(x: jax.Array, index: Index, window_dims: WindowDims) -> jax.Array:
    """Returns what every output reads at tap ``index``, as ``[*batch, *out, channels]``."""
    return strided_slice(x, spatial_dims(x, window_dims), tap_slices(index, window_dims))


def tap_slices(index: Index, window_dims: WindowDims) -> list[Slice]:
    """Returns the slice that tap ``index`` reads along each spatial dimension."""
    return [
        (offset * dim.dilation - dim.low, dim.out, dim.stride)
        for offset, dim in zip(tap_offsets(index, window_dims), window_dims, strict=True)
    ]


def strided_slice(x: jax.Array, dims: Sequence[int], slices: Sequence[Slice]) -> jax.Array:
    """Takes a slice from each of ``dims``, and all of every other dimension."""
    starts: list[Any] = [0] * x.ndim
    lengths, steps = list(x.shape), [1] * x.ndim
    for dim, (start, count, step) in zip(dims, slices, strict=True):
        starts[dim], lengths[dim], steps[dim] = start, dilated_size(count, step), step
    if not all(isinstance(start, int) for start in starts):
        starts = [np.int32(i) if isinstance(i, int) else i.astype("int32") for i in starts]
        x = lax.dynamic_slice(x, starts, lengths, allow_negative_indices=False)
        starts = [0] * x.ndim
    limits = [start + length for start, length in zip(starts, lengths, strict=True)]
    return lax.slice(x, starts, limits, steps)


def extract_patches(x: jax.Array, window_dims: WindowDims) -> jax.Array:
    """Copies out every window, as ``[*batch, *out, *window, channels]``."""
    first = spatial_dims(x, window_dims).start
    start, output_steps, tap_steps = _flat_steps(window_dims)
    sizes = [*(dim.out for dim in window_dims), *(dim.window for dim in window_dims)]
    flat = lax.collapse(x, first, first + len(window_dims))
    return materialize(_as_strided(flat, first, start, sizes, [*output_steps, *tap_steps]))


def _flat_steps(window_dims: WindowDims) -> tuple[int, list[int], list[int]]:
    """Describes the windows over an input whose spatial dimensions are flattened into one.

    Returns:
        The index of the first tap, the step between outputs along each spatial dimension, and
        the step between taps along each.
    """
    sizes = [dim.size for dim in window_dims]
    pairs = [(dim, math.prod(sizes[d + 1 :])) for d, dim in enumerate(window_dims)]
    return (
        sum(-dim.low * step for dim, step in pairs),
        [dim.stride * step for dim, step in pairs],
        [dim.dilation * step for dim, step in pairs],
    )


def _as_strided(
    x: jax.Array, dim: int, start: int, sizes: Sequence[int], steps: Sequence[int]
) -> jax.Array:
    """Replaces ``dim`` by overlapping views of these ``sizes``, like NumPy's ``as_strided``.

    If copies of a row are joined end to end and split into rows that are ``step`` longer, each
    begins ``step`` further on. XLA folds all of this into the indices of one vectorised copy,
    where a gather or a stack of slices takes two to five times as long.
    """
    x = lax.slice_in_dim(x, start, None, axis=dim)
    for depth, (size, step) in enumerate(zip(sizes, steps, strict=True)):
        before, length, after = x.shape[:dim], x.shape[dim], x.shape[dim + 1 :]
        inner = zip(sizes[depth + 1 :], steps[depth + 1 :], strict=True)
        needed = 1 + sum((inner_size - 1) * inner_step for inner_size, inner_step in inner)
        row = length + step
        copies = ceil_div(size * row, length)
        old_dims = [d + (d >= dim) for d in range(x.ndim)]
        x = lax.broadcast_in_dim(x, (*before, copies, length, *after), old_dims)
        x = lax.slice_in_dim(lax.collapse(x, dim, dim + 2), 0, size * row, axis=dim)
        x = lax.slice_in_dim(x.reshape(*before, size, row, *after), 0, needed, axis=dim + 1)
        dim += 1
    return lax.squeeze(x, [dim])

"""Folds over the taps of a window that slides along every dimension of an array."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from flax_xla_ops._core.arguments import parse_padding, parse_per_dim, to_hashable
from flax_xla_ops._core.shapes import ceil_div
from flax_xla_ops._core.windows import (
    PADDINGS,
    WindowDim,
    WindowDims,
    dilated_size,
    resolve_padding,
    tap_count,
    tap_offsets,
)
from flax_xla_ops.ops._pad import pad_then_crop
from flax_xla_ops.ops._reductions.reducers import Arrays, left_fold


def window_axes(
    shape: Sequence[int], window: Any, strides: Any, padding: Any, lhs_dilation: Any, dilation: Any
) -> WindowDims:
    """The geometry that ``lax.reduce_window``'s arguments describe."""
    names = "window_dimensions", "window_strides", "base_dilation", "window_dilation"
    given = zip(names, to_hashable((window, strides, lhs_dilation, dilation)), strict=True)
    window, strides, lhs_dilation, dilation = (parse_per_dim(*pair, len(shape)) for pair in given)
    padding = parse_padding(to_hashable(padding), len(shape), PADDINGS)
    pairs = resolve_padding(padding, shape, list(map(dilated_size, window, dilation)), strides)
    return tuple(map(WindowDim.padded, shape, window, pairs, strides, dilation, lhs_dilation))


def output_shape(window_dims: WindowDims) -> tuple[int, ...]:
    return tuple(window_dim.out for window_dim in window_dims)


def reads_padding(window_dims: WindowDims) -> bool:
    return any(a.low > 0 or a.high > 0 or a.input_dilation > 1 for a in window_dims)


def fold_taps(
    step: Callable[[Arrays, Arrays], Arrays],
    first: Arrays,
    arrays: Arrays,
    fills: Sequence[Any],
    window_dims: WindowDims,
) -> Arrays:
    """Folds every window of ``arrays`` into ``first`` at once, in row-major order."""
    phased = [_by_phase(x, fill, window_dims) for x, fill in zip(arrays, fills, strict=True)]
    shape = output_shape(window_dims)

    def read(index: Any) -> Arrays:
        positions = [
            at * a.dilation
            for at, a in zip(tap_offsets(index, window_dims), window_dims, strict=True)
        ]
        starts, phases = zip(*map(divmod, positions, (a.stride for a in window_dims)), strict=True)
        corner = [jnp.asarray(at, "int32") for at in (*phases, *starts)]
        sizes = (*[1] * len(window_dims), *shape)
        return [
            lax.dynamic_slice(x, corner, sizes, allow_negative_indices=False).reshape(shape)
            for x in phased
        ]

    return (
        left_fold(step, first, read, tap_count(window_dims)) if window_dims else step(first, arrays)
    )


def _by_phase(x: jax.Array, fill: Any, window_dims: WindowDims) -> jax.Array:
    """Pads ``x`` and lays it out as ``[*strides, *steps]``.

    Each tap is then one dense block, so its gradient costs as much as the output and
    not as much as the input.
    """
    steps = [
        window_dim.out + ceil_div(window_dim.span, window_dim.stride) - 1
        for window_dim in window_dims
    ]
    edges = [
        (
            a.low,
            count * a.stride - a.low - dilated_size(a.size, a.input_dilation),
            a.input_dilation - 1,
        )
        for a, count in zip(window_dims, steps, strict=True)
    ]
    x = pad_then_crop(x, fill, edges)
    x = x.reshape(
        [n for a, count in zip(window_dims, steps, strict=True) for n in (count, a.stride)]
    )
    return x.transpose([*range(1, x.ndim, 2), *range(0, x.ndim, 2)])

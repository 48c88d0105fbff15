"""Folds over the taps of a window that slides along every dimension of an array."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from flax_xla_ops._core.arguments import frozen, padding_pairs, per_axis
from flax_xla_ops.ops.padding import pad_then_crop
from flax_xla_ops.ops.reductions.reducers import Arrays, left_fold
from flax_xla_ops.ops.windows.axis import (
    PADDINGS,
    Axes,
    Axis,
    ceil_div,
    dilated,
    resolve_padding,
    tap_count,
)
from flax_xla_ops.ops.windows.taps import tap_offsets


def window_axes(
    shape: Sequence[int], window: Any, strides: Any, padding: Any, holes: Any, dilation: Any
) -> Axes:
    """The geometry that ``lax.reduce_window``'s arguments describe."""
    names = "window_dimensions", "window_strides", "base_dilation", "window_dilation"
    given = zip(names, frozen((window, strides, holes, dilation)), strict=True)
    window, strides, holes, dilation = (per_axis(*pair, len(shape)) for pair in given)
    padding = padding_pairs(frozen(padding), len(shape), PADDINGS)
    pairs = resolve_padding(padding, shape, list(map(dilated, window, dilation)), strides)
    return tuple(map(Axis.padded, shape, window, pairs, strides, dilation, holes))


def output_shape(axes: Axes) -> tuple[int, ...]:
    return tuple(axis.out for axis in axes)


def sliding_dims(axes: Axes) -> list[int]:
    """The dimensions along which an output reads anything but the input at its own place."""
    return [dim for dim, axis in enumerate(axes) if axis != Axis(axis.size, 1, axis.size)]


def reads_padding(axes: Axes) -> bool:
    return any(a.low > 0 or a.high > 0 or a.input_dilation > 1 for a in axes)


def fold_taps(
    step: Callable[[Arrays, Arrays], Arrays],
    first: Arrays,
    arrays: Arrays,
    fills: Sequence[Any],
    axes: Axes,
) -> Arrays:
    """Folds every window of ``arrays`` into ``first`` at once, in row-major order."""
    phased = [_by_phase(x, fill, axes) for x, fill in zip(arrays, fills, strict=True)]
    shape = output_shape(axes)

    def read(index: Any) -> Arrays:
        positions = [at * a.dilation for at, a in zip(tap_offsets(index, axes), axes, strict=True)]
        starts, phases = zip(*map(divmod, positions, (a.stride for a in axes)), strict=True)
        corner = [jnp.asarray(at, "int32") for at in (*phases, *starts)]
        sizes = (*[1] * len(axes), *shape)
        return [
            lax.dynamic_slice(x, corner, sizes, allow_negative_indices=False).reshape(shape)
            for x in phased
        ]

    return left_fold(step, first, read, tap_count(axes)) if axes else step(first, arrays)


def _by_phase(x: jax.Array, fill: Any, axes: Axes) -> jax.Array:
    """Pads ``x`` and lays it out as ``[*strides, *steps]``.

    Each tap is then one dense block, so its gradient costs as much as the output and
    not as much as the input.
    """
    steps = [axis.out + ceil_div(axis.span, axis.stride) - 1 for axis in axes]
    edges = [
        (a.low, count * a.stride - a.low - dilated(a.size, a.input_dilation), a.input_dilation - 1)
        for a, count in zip(axes, steps, strict=True)
    ]
    x = pad_then_crop(x, fill, edges)
    x = x.reshape([n for a, count in zip(axes, steps, strict=True) for n in (count, a.stride)])
    return x.transpose([*range(1, x.ndim, 2), *range(0, x.ndim, 2)])

"""Folds over the taps of a window that slides along every dimension of an array."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from flax_xla_ops._core.arguments import Padding, PerDim, parse_padding, parse_per_dim, to_hashable
from flax_xla_ops._core.shapes import ceil_div
from flax_xla_ops._core.types import Shape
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
from flax_xla_ops.ops._reductions.reducers import Arrays, fold_left


def parse_window_dims(
    shape: Shape,
    window_dimensions: PerDim,
    window_strides: PerDim,
    padding: Padding,
    base_dilation: PerDim = None,
    window_dilation: PerDim = None,
) -> WindowDims:
    """Returns the geometry that ``lax.reduce_window``'s arguments describe."""
    names = "window_dimensions", "window_strides", "base_dilation", "window_dilation"
    values = to_hashable((window_dimensions, window_strides, base_dilation, window_dilation))
    window, strides, input_dilation, dilation = (
        parse_per_dim(name, value, len(shape)) for name, value in zip(names, values, strict=True)
    )
    padding = parse_padding(to_hashable(padding), len(shape), PADDINGS)
    pairs = resolve_padding(padding, shape, list(map(dilated_size, window, dilation)), strides)
    return tuple(
        map(WindowDim.from_padding, shape, window, pairs, strides, dilation, input_dilation)
    )


def output_shape(window_dims: WindowDims) -> Shape:
    return tuple(dim.out for dim in window_dims)


def has_padding(window_dims: WindowDims) -> bool:
    """Returns whether there is padding at an edge or, through dilation, between the inputs."""
    return any(dim.low > 0 or dim.high > 0 or dim.input_dilation > 1 for dim in window_dims)


def fold_taps(
    step: Callable[[Arrays, Arrays], Arrays],
    init: Arrays,
    arrays: Arrays,
    fills: Sequence[ArrayLike],
    window_dims: WindowDims,
) -> Arrays:
    """Folds every window of ``arrays``, padded with ``fills``, into ``init`` in row-major order."""
    if not window_dims:
        return step(init, arrays)
    phased = [_split_phases(x, fill, window_dims) for x, fill in zip(arrays, fills, strict=True)]
    shape = output_shape(window_dims)

    def read_tap(index: int | jax.Array) -> Arrays:
        offsets = zip(tap_offsets(index, window_dims), window_dims, strict=True)
        positions = [offset * dim.dilation for offset, dim in offsets]
        strides = [dim.stride for dim in window_dims]
        starts, phases = zip(*map(divmod, positions, strides), strict=True)
        corner = [jnp.asarray(start, "int32") for start in (*phases, *starts)]
        sizes = (*[1] * len(window_dims), *shape)
        return [
            lax.dynamic_slice(x, corner, sizes, allow_negative_indices=False).reshape(shape)
            for x in phased
        ]

    return fold_left(step, init, read_tap, tap_count(window_dims))


def _split_phases(x: jax.Array, fill: ArrayLike, window_dims: WindowDims) -> jax.Array:
    """Pads ``x`` and rearranges it to ``[*strides, *steps]``, its polyphase decomposition.

    Each tap is then one dense block, so its gradient costs as much as the output and
    not as much as the input.
    """
    config, split_shape = [], []
    for dim in window_dims:
        steps = dim.out + ceil_div(dim.span, dim.stride) - 1
        high = steps * dim.stride - dim.low - dilated_size(dim.size, dim.input_dilation)
        config.append((dim.low, high, dim.input_dilation - 1))
        split_shape += [steps, dim.stride]
    x = pad_then_crop(x, fill, config).reshape(split_shape)
    return x.transpose([*range(1, x.ndim, 2), *range(0, x.ndim, 2)])

"""Winograd's minimal filtering: up to four times fewer products for small windows.

A tile of 6 inputs along each axis is evaluated at 6 points, multiplied by the kernel
at the same points, and interpolated back to ``7 - window`` outputs. All three
transforms are matrix products with constants, which XLA runs near the machine's peak.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import jax
import numpy as np
from jax import lax

from flax_xla_ops._core.fusion import materialize
from flax_xla_ops.ops.conv.problem import Method, Problem
from flax_xla_ops.ops.windows.axis import Axes, Axis, ceil_div
from flax_xla_ops.ops.windows.frame import Frame
from flax_xla_ops.ops.windows.taps import as_strided, flat_steps, spatial_dims, take

# With infinity. Reciprocal pairs of points round far less than the usual 0, ±1, ±2.
_POINTS = (0.0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)
_TILE = len(_POINTS) + 1
LARGEST_WINDOW = _TILE - 1


def outputs_per_tile(axis: Axis) -> int:
    return 1 if axis.window == 1 else _TILE + 1 - axis.window


def _output(x: jax.Array, w: jax.Array, problem: Problem) -> jax.Array:
    axes = problem.axes
    kernel = _transform(_evaluation(axes, problem.window), w)
    kernel = kernel.reshape(-1, problem.inputs, problem.groups, problem.outputs)
    products = _dot(_input_tiles(x, problem), kernel.swapaxes(1, 2), 3)
    sizes = [outputs_per_tile(axis) for axis in axes]
    tiles = _transform(_evaluation(axes, sizes).T, products)

    counts = _tile_counts(axes)
    stored = [*sizes, problem.groups, *counts, x.shape[0]]
    steps = [math.prod(stored[d + 1 :]) for d in range(len(stored))]
    rank = len(axes)
    order = [-1, *(d for a in range(rank) for d in (rank + 1 + a, a)), rank]
    y = _copy(tiles.reshape(-1, problem.outputs), [(stored[d], steps[d]) for d in order])
    y = y.reshape(x.shape[0], *np.multiply(counts, sizes), -1)
    return take(y, spatial_dims(y, axes), [(0, axis.out, 1) for axis in axes])


def _kernel_gradient(x: jax.Array, g: jax.Array, problem: Problem) -> jax.Array:
    axes = problem.axes
    sizes = [outputs_per_tile(axis) for axis in axes]
    apart = tuple(
        Axis(axis.out, size, count, stride=size)
        for axis, size, count in zip(axes, sizes, _tile_counts(axes), strict=True)
    )
    cotangents = _tiles(g, apart, _evaluation(axes, sizes), problem.groups)
    products = _dot(_input_tiles(x, problem), cotangents, 2)
    gradient = _transform(_evaluation(axes, problem.window).T, products)
    gradient = gradient.reshape(*problem.window, *products.shape[1:])
    return lax.collapse(gradient.swapaxes(-3, -2), gradient.ndim - 2)


def _tile_counts(axes: Axes) -> list[int]:
    return [ceil_div(axis.out, outputs_per_tile(axis)) for axis in axes]


def _input_tiles(x: jax.Array, problem: Problem) -> jax.Array:
    overlapping = tuple(
        replace(axis, window=_points(axis), out=count, stride=outputs_per_tile(axis))
        for axis, count in zip(problem.axes, _tile_counts(problem.axes), strict=True)
    )
    square = _evaluation(problem.axes, [axis.window for axis in overlapping])
    return _tiles(x, overlapping, np.linalg.inv(square).T, problem.groups)


def _tiles(x: jax.Array, tiling: Axes, matrix: np.ndarray, groups: int) -> jax.Array:
    """Transforms each window of ``tiling``: ``[points, groups, tiles, channels]``."""
    frame = Frame.of(tiling, devices=1)
    x = materialize(frame.inputs(x))
    _, by_tile, by_tap = flat_steps(frame.axes)
    runs = [
        *((a.window, step * groups) for a, step in zip(tiling, by_tap, strict=True)),
        (groups, 1),
        *((a.out, step * groups) for a, step in zip(tiling, by_tile, strict=True)),
        (x.shape[0], math.prod(x.shape[1:-1]) * groups),
    ]
    channels = x.shape[-1] // groups
    transformed = _transform(matrix, _copy(x.reshape(-1, channels), runs))
    return transformed.reshape(len(matrix), groups, -1, channels)


def _copy(rows: jax.Array, runs: Sequence[tuple[int, int]]) -> jax.Array:
    sizes, steps = zip(*runs, strict=True)
    return materialize(as_strided(rows, 0, 0, sizes, steps))


def _points(axis: Axis) -> int:
    return 1 if axis.window == 1 else _TILE


def _evaluation(axes: Axes, sizes: Sequence[int]) -> np.ndarray:
    """The matrix that evaluates a polynomial of ``sizes`` coefficients at each point."""

    def along(axis: Axis, size: int) -> np.ndarray:
        if axis.window == 1:
            return np.ones((1, 1))
        at_infinity = np.eye(size)[-1]
        return np.vstack([np.vander(_POINTS, size, increasing=True), at_infinity])

    return reduce(np.kron, map(along, axes, sizes))


def _transform(matrix: np.ndarray, x: jax.Array) -> jax.Array:
    flat = x.reshape(matrix.shape[1], -1)
    return lax.dot(matrix.astype(x.dtype), flat, precision=lax.Precision.HIGHEST)


def _dot(a: jax.Array, b: jax.Array, summed: int) -> jax.Array:
    """One product for each point and group, over ``a``'s dimension ``summed``."""
    numbers = (((summed,), (2,)), ((0, 1), (0, 1)))
    return lax.dot_general(a, b, numbers, lax.Precision.HIGHEST)


WINOGRAD = Method("Winograd", _output, _kernel_gradient)

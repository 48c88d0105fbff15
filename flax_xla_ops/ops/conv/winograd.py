"""Winograd's F(4x4, 3x3): a 3x3 convolution with a quarter of the products.

Each 6x6 tile of the input and the kernel are evaluated at 36 points, multiplied there,
and interpolated back to 4x4 outputs. All three transforms are products with constant
matrices, which XLA runs near the machine's peak.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np
from jax import lax

from flax_xla_ops._core.fusion import materialize, recompute_after
from flax_xla_ops.ops.conv.problem import Method, Problem
from flax_xla_ops.ops.windows.axis import Axes, Axis, ceil_div
from flax_xla_ops.ops.windows.frame import Frame
from flax_xla_ops.ops.windows.taps import as_strided, flat_steps, take

_WINDOW, _STEP, _TILE = 3, 4, 6
POINTS, OUTPUTS = _TILE**2, _STEP**2


def _evaluation(size: int) -> np.ndarray:
    """The matrix that evaluates a ``size`` by ``size`` polynomial at every point."""
    # Reciprocal pairs round far less than the usual 0, ±1, ±2. The last row is infinity.
    finite = np.vander([0, 2 / 3, -2 / 3, 3 / 2, -3 / 2], size, increasing=True)
    along_one_axis = np.vstack([finite, np.eye(size)[-1]])
    return np.kron(along_one_axis, along_one_axis)


def tile_counts(axes: Axes) -> list[int]:
    return [ceil_div(axis.out, _STEP) for axis in axes]


def _output(x: jax.Array, w: jax.Array, problem: Problem) -> jax.Array:
    kernel = _transform(_evaluation(_WINDOW), w)
    kernel = kernel.reshape(POINTS, problem.inputs, problem.groups, problem.outputs)
    products = _dot(_input_tiles(x, problem), kernel.swapaxes(1, 2), summed=3)
    tiles = _transform(_evaluation(_STEP).T, products)

    batch, (rows, columns) = x.shape[0], tile_counts(problem.axes)
    stored = (_STEP, _STEP, problem.groups, rows, columns, batch)
    runs = [(stored[d], math.prod(stored[d + 1 :])) for d in (5, 3, 0, 4, 1, 2)]
    y = _copy(tiles.reshape(-1, problem.outputs), runs)
    y = y.reshape(batch, rows * _STEP, columns * _STEP, -1)
    return take(y, (1, 2), [(0, axis.out, 1) for axis in problem.axes])


def _kernel_gradient(x: jax.Array, g: jax.Array, problem: Problem) -> jax.Array:
    x, g = recompute_after(x, g)
    side_by_side = tuple(
        Axis(axis.out, _STEP, count, stride=_STEP)
        for axis, count in zip(problem.axes, tile_counts(problem.axes), strict=True)
    )
    cotangents = _tiles(g, side_by_side, _evaluation(_STEP), problem.groups)
    products = _dot(_input_tiles(x, problem), cotangents, summed=2)
    gradient = _transform(_evaluation(_WINDOW).T, products)
    gradient = gradient.reshape(*problem.window, *products.shape[1:])
    return lax.collapse(gradient.swapaxes(2, 3), 3)


def _input_tiles(x: jax.Array, problem: Problem) -> jax.Array:
    overlapping = tuple(
        replace(axis, window=_TILE, out=count, stride=_STEP)
        for axis, count in zip(problem.axes, tile_counts(problem.axes), strict=True)
    )
    return _tiles(x, overlapping, np.linalg.inv(_evaluation(_TILE)).T, problem.groups)


def _tiles(x: jax.Array, tiling: Axes, matrix: np.ndarray, groups: int) -> jax.Array:
    """Transforms each window of ``tiling``: ``[points, groups, tiles, channels]``."""
    frame = Frame.of(tiling)
    x = materialize(frame.inputs(x))
    _, by_tile, by_tap = flat_steps(frame.axes)
    runs = [
        *((axis.window, step * groups) for axis, step in zip(tiling, by_tap, strict=True)),
        (groups, 1),
        *((axis.out, step * groups) for axis, step in zip(tiling, by_tile, strict=True)),
        (x.shape[0], math.prod(x.shape[1:-1]) * groups),
    ]
    channels = x.shape[-1] // groups
    transformed = _transform(matrix, _copy(x.reshape(-1, channels), runs))
    return transformed.reshape(POINTS, groups, -1, channels)


def _copy(rows: jax.Array, runs: Sequence[tuple[int, int]]) -> jax.Array:
    """Reorders ``rows`` by ``(size, step)`` for each new dimension."""
    sizes, steps = zip(*runs, strict=True)
    return materialize(as_strided(rows, 0, 0, sizes, steps))


def _transform(matrix: np.ndarray, x: jax.Array) -> jax.Array:
    flat = x.reshape(matrix.shape[1], -1)
    return lax.dot(matrix.astype(x.dtype), flat, precision=lax.Precision.HIGHEST)


def _dot(a: jax.Array, b: jax.Array, summed: int) -> jax.Array:
    """One product for each point and group, over ``a``'s dimension ``summed``."""
    numbers = (((summed,), (2,)), ((0, 1), (0, 1)))
    return lax.dot_general(a, b, numbers, lax.Precision.HIGHEST)


WINOGRAD = Method("Winograd", _output, _kernel_gradient)

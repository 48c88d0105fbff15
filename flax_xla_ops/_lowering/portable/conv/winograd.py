"""Winograd's algorithm: a small square window with a quarter to a half of the multiplications.

Each tile of the input, up to 6x6, and the kernel are evaluated at as many points, multiplied
there, and interpolated back to a block of outputs. All three transforms are matmuls with
constant matrices, which XLA runs near the machine's peak.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np
from jax import lax

from flax_xla_ops._core.shapes import ceil_div
from flax_xla_ops._core.windows import WindowDim
from flax_xla_ops._lowering.conv.problem import Method, Problem
from flax_xla_ops._lowering.portable.fusion import materialize, recompute_after
from flax_xla_ops._lowering.portable.windows.halo_tiling import HaloTiling
from flax_xla_ops._lowering.portable.windows.taps import as_strided, flat_steps, strided_slice

# Reciprocal pairs round far less than the usual 0, ±1, ±2. Infinity is the last point.
_FINITE_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)
LARGEST_TILE = len(_FINITE_POINTS) + 1
COST_OF_A_COPY = 35


@dataclass(frozen=True)
class Tiling:
    """Blocks of ``step`` by ``step`` outputs."""

    problem: Problem
    step: int

    @classmethod
    def choose_cheapest(cls, problem: Problem) -> "Tiling":
        steps = range(2, LARGEST_TILE + 2 - problem.window[0])
        return min((cls(problem, step) for step in steps), key=lambda tiling: tiling.cost)

    @property
    def side(self) -> int:
        """The side of one tile of the input."""
        return self.step + self.problem.window[0] - 1

    @property
    def counts(self) -> list[int]:
        return [ceil_div(window_dim.out, self.step) for window_dim in self.problem.window_dims]

    @property
    def tiles(self) -> int:
        return self.problem.batch * math.prod(self.counts)

    @property
    def stored(self) -> int:
        """The transformed tiles' elements, for each group."""
        return self.side**2 * self.tiles * (self.problem.inputs + self.problem.outputs)

    @property
    def cost(self) -> int:
        """The cost in multiplications for each group, with the transforms and the copies."""
        inputs, outputs, points = self.problem.inputs, self.problem.outputs, self.side**2
        each = inputs * outputs + points * inputs + self.step**2 * outputs
        kernel = (self.problem.taps + COST_OF_A_COPY) * inputs * outputs
        return points * (self.tiles * each + kernel) + COST_OF_A_COPY * self.stored

    def evaluation_matrix(self, size: int) -> np.ndarray:
        """Returns the matrix that evaluates a ``size`` by ``size`` polynomial at every point."""
        finite = np.vander(_FINITE_POINTS[: self.side - 1], size, increasing=True)
        along_one_axis = np.vstack([finite, np.eye(size)[-1]])
        return np.kron(along_one_axis, along_one_axis)

    def transform_input(self, x: jax.Array) -> jax.Array:
        pairs = zip(self.problem.window_dims, self.counts, strict=True)
        overlapping = [replace(a, window=self.side, out=n, stride=self.step) for a, n in pairs]
        return self._transform_tiles(
            x, overlapping, np.linalg.inv(self.evaluation_matrix(self.side)).T
        )

    def transform_cotangent(self, g: jax.Array) -> jax.Array:
        pairs = zip(self.problem.window_dims, self.counts, strict=True)
        side_by_side = [WindowDim(a.out, self.step, n, stride=self.step) for a, n in pairs]
        return self._transform_tiles(g, side_by_side, self.evaluation_matrix(self.step))

    def _transform_tiles(
        self, x: jax.Array, windows: Sequence[WindowDim], matrix: np.ndarray
    ) -> jax.Array:
        """Returns the transformed tiles, as ``[points, groups, tiles, channels]``."""
        tiling, groups = HaloTiling.plan(tuple(windows)), self.problem.groups
        x = materialize(tiling.tile_input(x))
        _, tile_steps, tap_steps = flat_steps(tiling.window_dims)
        layout = [
            *(
                (window_dim.window, step * groups)
                for window_dim, step in zip(windows, tap_steps, strict=True)
            ),
            (groups, 1),
            *(
                (window_dim.out, step * groups)
                for window_dim, step in zip(windows, tile_steps, strict=True)
            ),
            (x.shape[0], math.prod(x.shape[1:-1]) * groups),
        ]
        channels = x.shape[-1] // groups
        transformed = _transform(matrix, _copy_strided(x.reshape(-1, channels), layout))
        return transformed.reshape(len(matrix), groups, -1, channels)


def _compute_output(x: jax.Array, w: jax.Array, problem: Problem) -> jax.Array:
    tiling = Tiling.choose_cheapest(problem)
    kernel = _transform(tiling.evaluation_matrix(problem.window[0]), w)
    kernel = kernel.reshape(-1, problem.inputs, problem.groups, problem.outputs)
    products = _dot(tiling.transform_input(x), kernel.swapaxes(1, 2), contracted=3)
    tiles = _transform(tiling.evaluation_matrix(tiling.step).T, products)

    batch, step, (rows, columns) = x.shape[0], tiling.step, tiling.counts
    stored = (step, step, problem.groups, rows, columns, batch)
    layout = [(stored[d], math.prod(stored[d + 1 :])) for d in (5, 3, 0, 4, 1, 2)]
    y = _copy_strided(tiles.reshape(-1, problem.outputs), layout)
    y = y.reshape(batch, rows * step, columns * step, -1)
    return strided_slice(y, (1, 2), [(0, window_dim.out, 1) for window_dim in problem.window_dims])


def _compute_kernel_gradient(x: jax.Array, g: jax.Array, problem: Problem) -> jax.Array:
    (x, g), tiling = recompute_after(x, g), Tiling.choose_cheapest(problem)
    products = _dot(tiling.transform_input(x), tiling.transform_cotangent(g), contracted=2)
    gradient = _transform(tiling.evaluation_matrix(problem.window[0]).T, products)
    gradient = gradient.reshape(*problem.window, *products.shape[1:])
    return lax.collapse(gradient.swapaxes(2, 3), 3)


def _copy_strided(rows: jax.Array, layout: Sequence[tuple[int, int]]) -> jax.Array:
    """Reorders ``rows`` by ``(size, step)`` for each new dimension."""
    sizes, steps = zip(*layout, strict=True)
    return materialize(as_strided(rows, 0, 0, sizes, steps))


def _transform(matrix: np.ndarray, x: jax.Array) -> jax.Array:
    flat = x.reshape(matrix.shape[1], -1)
    return lax.dot(matrix.astype(x.dtype), flat, precision=lax.Precision.HIGHEST)


def _dot(a: jax.Array, b: jax.Array, contracted: int) -> jax.Array:
    """Computes one matmul for each point and group, over ``a``'s dimension ``contracted``."""
    numbers = (((contracted,), (2,)), ((0, 1), (0, 1)))
    return lax.dot_general(a, b, numbers, lax.Precision.HIGHEST)


WINOGRAD = Method("Winograd", _compute_output, _compute_kernel_gradient)

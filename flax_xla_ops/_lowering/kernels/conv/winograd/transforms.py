"""Winograd's transforms, which evaluate a tile at a few points and interpolate it back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from flax_xla_ops._core.shapes import ceil_div
from flax_xla_ops._core.windows import WindowDim, WindowDims
from flax_xla_ops._lowering.codegen.control import loop
from flax_xla_ops._lowering.codegen.function import current_function
from flax_xla_ops._lowering.codegen.index import Int
from flax_xla_ops._lowering.codegen.vector import Vector, fma
from flax_xla_ops._lowering.codegen.view import Lanes, View

# Reciprocal pairs round far less than the usual 0, ±1, ±2. Infinity is the last point.
_POINTS = {4: (0, 1, -1), 6: (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)}
SIZES = tuple(_POINTS)


@dataclass(frozen=True)
class Transforms:
    """The matrices for input patches of ``size`` by ``size``, and a square ``window``."""

    size: int
    window: int

    @property
    def block(self) -> int:
        """The side of the block of outputs that one patch gives."""
        return self.size - self.window + 1

    def to_patches(self, window_dims: WindowDims) -> WindowDims:
        """Returns the geometry in which each window is a patch."""
        block = self.block
        return tuple(
            WindowDim(dim.size, self.size, ceil_div(dim.out, block), block, low=dim.low)
            for dim in window_dims
        )

    @cached_property
    def of_input(self) -> np.ndarray:
        return (self._interpolation / self._scales).round(12)

    @cached_property
    def of_kernel(self) -> np.ndarray:
        return self._evaluate(self.window) * self._scales

    @cached_property
    def of_output(self) -> np.ndarray:
        return self._evaluate(self.block)

    @cached_property
    def _interpolation(self) -> np.ndarray:
        return np.linalg.inv(self._evaluate(self.size)).T

    @cached_property
    def _scales(self) -> np.ndarray:
        """Gives each of the input's rows a 1, and moves the factor to the smaller kernel."""
        return np.array([[row[abs(row) > 1e-9][-1]] for row in self._interpolation])

    def _evaluate(self, terms: int) -> np.ndarray:
        finite = np.vander(_POINTS[self.size], terms, increasing=True)
        return np.vstack([finite, np.eye(terms)[-1]])


def transform(
    matrix: np.ndarray,
    read: Callable[[Int, Int], Vector],
    write: Callable[[Int, int, Vector], None],
    scratch: View,
    rows: Int | None = None,
) -> None:
    """Calls ``write(i, j, y[i, j])``, where ``y = matrix @ x @ matrix.T`` and ``read`` gives ``x``.

    ``scratch`` holds a square of vectors. ``rows`` limits ``i``.
    """
    whole, (height, width) = Lanes(0, current_function().lanes), matrix.shape
    for b in loop(0, width):
        for i, value in enumerate(_multiply(matrix, [read(a, b) for a in range(width)])):
            scratch[i, b, whole] = value
    for row in loop(0, height if rows is None else rows):
        for j, value in enumerate(
            _multiply(matrix, [scratch[row, b, whole] for b in range(width)])
        ):
            write(row, j, value)


def _multiply(matrix: np.ndarray, xs: Sequence[Vector]) -> list[Vector]:
    """Returns ``matrix @ xs``. Opposite points share their even and odd parts."""
    results = []
    for row in matrix:
        if len(xs) > len(matrix):  # the points run along the row
            terms = [(row[0], xs[0]), (row[-1], xs[-1])]
            for i in range(1, len(xs) - 1, 2):
                is_even = np.isclose(row[i], row[i + 1])
                terms.append((row[i], xs[i] + xs[i + 1] if is_even else xs[i] - xs[i + 1]))
            results.append(_add_terms(terms))
        elif row[::2].any() and row[1::2].any():
            sign = np.sign(row[1::2][row[1::2] != 0][-1])
            even = _add_terms(list(zip(row[::2], xs[::2], strict=True)))
            odd = _add_terms(list(zip(sign * row[1::2], xs[1::2], strict=True)))
            results.append(even + odd if sign > 0 else even - odd)
        else:
            results.append(_add_terms(list(zip(row, xs, strict=True))))
    return results


def _add_terms(terms: Sequence[tuple[float, Vector]]) -> Vector:
    (factor, total), *rest = sorted(
        (t for t in terms if t[0]), key=lambda t: not np.isclose(t[0], 1)
    )
    total = total if np.isclose(factor, 1) else total * float(factor)
    for factor, x in rest:
        total = total + x if np.isclose(factor, 1) else fma(x, float(factor), total)
    return total

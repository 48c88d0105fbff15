"""Finds the data on which Winograd's rounding would show, so that the kernels run it directly.

The algorithm rounds each output against its whole patch. That is as good as the direct method for
ordinary activations and weights. It would show beside an outlier or a NaN, in a window of zeros,
through a masked kernel, and in sums of whole numbers.
"""

from functools import reduce

import jax.numpy as jnp
import numpy as np

from flax_xla_ops._lowering.codegen.control import Register, grid, loop
from flax_xla_ops._lowering.codegen.index import Bool, Condition, Int
from flax_xla_ops._lowering.codegen.program import Program
from flax_xla_ops._lowering.codegen.vector import Mask, Vector, reduce_lanes, where
from flax_xla_ops._lowering.codegen.view import Lanes, View, vectors
from flax_xla_ops._lowering.kernels.conv.winograd.transforms import Transforms
from flax_xla_ops._lowering.kernels.tiles import Tile, Tiling

_MAX_RATIO = 64.0
"""How much larger a patch's largest input may be than that of any window in it."""
_LARGEST = 2.0**100
"""Beyond this, the transforms could overflow where the direct method does not."""


class InputCheck:
    """Checks the patches of staged tiles."""

    def __init__(self, program: Program, tiling: Tiling, transforms: Transforms) -> None:
        self._transforms, self._lanes = transforms, program.lanes
        self._magnitudes = program.allocate(*tiling.input_shape, slack=program.lanes)

    def measure(self, tile: Tile, staged: View, channels: int) -> Vector:
        """Records each pixel's largest magnitude. Returns the bitwise or of all the inputs."""
        bits = Register()
        for pixel in grid(*tile.input_shape):
            largest = Register()
            for part in vectors(channels):
                x = staged[(*pixel, part)]
                largest.set(_take_larger(largest.get(), abs(x)))
                bits.set(bits.get().apply_to_bits("or", x))
            self._magnitudes[pixel] = reduce_lanes(_take_larger, largest.get())
        return bits.get()

    def is_unsafe(self, corner: tuple[Int, ...], rows: Int, columns: Int) -> Condition:
        """Checks the measured patch at ``corner``, of whose outputs only these many exist."""
        block, window = self._transforms.block, self._transforms.window
        patch, exists = self._magnitudes.shift(*corner), Mask.first(columns)
        largest, smallest = Register(), Register(np.inf)
        for row in loop(0, rows):
            taps = np.ndindex(window, window)
            shifted = (patch[0, row + i, Lanes(j, self._lanes)] for i, j in taps)
            windows = reduce(_take_larger, shifted)
            smallest.set(where(windows < smallest.get(), windows, smallest.get()))
        for row in loop(0, block + window - 1):
            for part in vectors(block + window - 1):
                largest.set(_take_larger(largest.get(), patch[0, row, part]))
        peak = reduce_lanes(_take_larger, largest.get())
        is_safe = (peak <= smallest.get() * _MAX_RATIO) & (peak < _LARGEST)
        return (exists & ~is_safe).any()


def are_weights_unsafe(packed: View, rows: int, width: int, dtype: np.dtype) -> Bool:
    """Checks a matrix of weights for zeros, for values that are not finite, and for round ones."""
    bits, irregular = Register(), Register()
    for row in loop(0, rows):
        for part in vectors(width):
            w = packed[row, part]
            is_regular = ((abs(w) > 0) & (abs(w) < _LARGEST)) | ~Mask.first(part.size)
            irregular.set(where(is_regular, irregular.get(), 1))
            bits.set(bits.get().apply_to_bits("or", w))
    return (irregular.get() > 0).any() | are_all_round(bits.get(), dtype)


def are_all_round(bits: Vector, dtype: np.dtype) -> Condition:
    """Returns whether floats with this bitwise or use at most half of ``dtype``'s digits."""
    unused = np.finfo("float32").nmant - jnp.finfo(dtype).nmant // 2
    digits = bits.apply_to_bits("and", (1 << unused) - 1)
    return ~(digits.apply_to_bits("or", Vector.of(1.0)) > 1).any()


def _take_larger(a: Vector, b: Vector) -> Vector:
    """Compares magnitudes by their bits, among which NaN is the largest."""
    return a.apply_to_bits("smax", b)

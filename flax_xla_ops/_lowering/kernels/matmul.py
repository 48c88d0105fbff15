"""The register-blocked matrix product that every convolution kernel is built on."""

import math
from collections.abc import Callable, Sequence
from itertools import product

from flax_xla_ops._core.shapes import ceil_div
from flax_xla_ops._lowering.codegen.control import Register
from flax_xla_ops._lowering.codegen.function import current_function
from flax_xla_ops._lowering.codegen.program import Program
from flax_xla_ops._lowering.codegen.vector import Vector, fma
from flax_xla_ops._lowering.codegen.view import Lanes, View

_MAX_VECTORS = 4
_PIPELINE = 8
"""Independent multiply-adds that keep two units with a latency of four cycles busy."""


class Accumulators:
    """A block of a product's result, ``rows`` by ``vectors``, that stays in registers."""

    def __init__(self, rows: int, vectors: int) -> None:
        self.registers = [[Register() for _ in range(vectors)] for _ in range(rows)]

    def add_product(self, left: Callable[[int, int], Vector], right: Sequence[Vector]) -> None:
        """Adds ``left(row, column) * right[column]`` to each register."""
        for row, registers in enumerate(self.registers):
            for column, register in enumerate(registers):
                register.set(fma(left(row, column), right[column], register.get()))

    def add_outer_product(self, left: Callable[[int], Vector], right: Sequence[Vector]) -> None:
        """Adds ``left(row) * right[column]``, loading each of ``left`` only once."""
        for row, registers in enumerate(self.registers):
            x = left(row)
            for register, y in zip(registers, right, strict=True):
                register.set(fma(x, y, register.get()))

    def store(self, to: View) -> None:
        """Writes whole vectors to the corner of a matrix."""
        lanes = current_function().lanes
        for row, registers in enumerate(self.registers):
            for column, register in enumerate(registers):
                to[row, Lanes(column * lanes, lanes)] = register.get()

    def get_row(self, row: int) -> list[Vector]:
        return [register.get() for register in self.registers[row]]


def choose_block(
    program: Program, rows: int, vectors: int, *, max_rows: int = 8, shares_loads: bool = True
) -> tuple[int, int]:
    """Returns the rows and vectors of the block that covers a result of this size the fastest.

    Args:
        program: Gives the number of registers.
        rows: The result's rows. A short last block costs as much as a full one.
        vectors: The vectors across the result. A narrow last block has its own code.
        max_rows: By default, as many as can each have an address in a general register.
        shares_loads: Whether one load serves a whole row, as in ``add_outer_product``.
    """

    def count_cycles(height: int, width: int) -> float:
        loads = width + height * (1 if shares_loads else width)
        return max(height * width, loads, _PIPELINE) / 2 + loads / 16 + 0.25 if width else 0

    def count_total(block: tuple[int, int]) -> tuple[float, int]:
        height, width = block
        across = vectors // width * count_cycles(*block) + count_cycles(height, vectors % width)
        return ceil_div(rows, height) * across, -math.prod(block)

    sizes = product(range(1, min(rows, max_rows) + 1), range(1, min(vectors, _MAX_VECTORS) + 1))
    # With no register to spare, LLVM sometimes spills in the innermost loop.
    fitting = ((h, w) for h, w in sizes if h * w + w + 1 < program.target.registers)
    return min(fitting, key=count_total)

"""Copies into scratch memory, from any layout."""

from flax_xla_ops._lowering.codegen.control import loop
from flax_xla_ops._lowering.codegen.function import current_function
from flax_xla_ops._lowering.codegen.index import Int
from flax_xla_ops._lowering.codegen.vector import transpose
from flax_xla_ops._lowering.codegen.view import Lanes, View, vectors
from flax_xla_ops._lowering.kernels.expression import Input


def copy_matrix(to: View, source: Input, rows: Int, columns: int) -> None:
    """Copies a matrix. If the source is stored by columns, it is transposed in registers."""
    lanes = current_function().lanes
    done: Int = 0
    if source.contiguous_dims == {0}:
        done = rows // lanes * lanes
        for row in loop(0, done, lanes):
            if columns == 1:
                to[Lanes(row, lanes), 0] = source[Lanes(row, lanes), 0]
                continue
            for part in vectors(columns):
                block = [source[Lanes(row, lanes), part.start + i] for i in range(part.size)]
                for i, x in enumerate(transpose([*block, *block[:1] * (lanes - part.size)])):
                    to[row + i, part] = x
    for row in loop(done, rows):
        for part in vectors(columns):
            to[row, part] = source[row, part]


def fill_rows(to: View, rows: Int, value: float) -> None:
    """Fills rows of a matrix. It may write less than one vector past their end."""
    lanes = current_function().lanes
    flat = View(to.buffer, (1,), to.offset)
    for start in loop(0, to.locate(rows), lanes):
        flat[Lanes(start, lanes)] = value

"""Sums that several tasks share, added up in a fixed order so that their bits never vary."""

import math

from flax_xla_ops._core.shapes import ceil_div
from flax_xla_ops._lowering.codegen.control import Register, loop, when
from flax_xla_ops._lowering.codegen.index import Int, minimum
from flax_xla_ops._lowering.codegen.program import Program
from flax_xla_ops._lowering.codegen.view import Lanes, View

MAX_PARTS = 64
_ELEMENTS_PER_TASK = 1 << 15


class PartialSums:
    """A copy of ``result`` for each of ``parts``. A single part may be the result itself."""

    def __init__(self, program: Program, parts: int, result: View) -> None:
        self._program, self._parts, self._result = program, parts, result
        self._size = result.buffer.size
        self._is_direct = parts == 1 and result.buffer.dtype == program.dtype
        if not self._is_direct:
            self._copies = program.allocate(parts, self._size, shared=True)

    def get_part(self, part: Int) -> View:
        """Returns one part's copy, which the part must write in full."""
        if self._is_direct:
            return self._result
        return View(self._copies.buffer, self._result.strides, self._copies.locate(part))

    def add_up(self) -> None:
        """Adds the stage that writes the result."""
        if self._is_direct:
            return
        lanes, flat = self._program.lanes, View(self._result.buffer, (1,))
        full, rest = self._size - self._size % lanes, self._size % lanes
        step = lanes * math.ceil(_ELEMENTS_PER_TASK / self._parts / lanes)

        def add(elements: Lanes) -> None:
            total = Register(self._copies[0, elements])
            for part in loop(1, self._parts):
                total.set(total.get() + self._copies[part, elements])
            flat[elements] = total.get()

        with self._program.stage(ceil_div(self._size, step)) as (task,):
            for start in loop(task * step, minimum((task + 1) * step, full), lanes):
                add(Lanes(start, lanes))
            if rest:
                with when(task < 1):
                    add(Lanes(full, rest))

"""Splits a convolution's output channels into panels, each as wide as a block of registers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from flax_xla_ops._core.shapes import ceil_div
from flax_xla_ops._lowering.codegen.control import grid, loop, when
from flax_xla_ops._lowering.codegen.index import Int, minimum
from flax_xla_ops._lowering.codegen.program import Program
from flax_xla_ops._lowering.codegen.view import Lanes, View
from flax_xla_ops._lowering.conv.problem import Problem
from flax_xla_ops._lowering.kernels.copy import copy_matrix
from flax_xla_ops._lowering.kernels.expression import Input
from flax_xla_ops._lowering.kernels.matmul import Accumulators, choose_block


def has_narrow_groups(problem: Problem, lanes: int) -> bool:
    """Returns whether several groups should share each vector, as in a depthwise convolution."""
    side_by_side = lanes // problem.outputs
    return problem.groups > 1 and side_by_side > 1 and side_by_side * problem.inputs <= 4 * lanes


class Panel(NamedTuple):
    """Neighbouring output channels, the first of which reads inputs from ``first_input`` on."""

    number: Int
    first_input: Int
    vectors: Sequence[Lanes]

    @property
    def first_output(self) -> Int:
        return self.vectors[0].start

    @property
    def width(self) -> int:
        return sum(part.size for part in self.vectors)


@dataclass(frozen=True)
class Panels:
    """The panels of one convolution.

    A wide group has panels of its own, and each of its inputs is broadcast across a panel. Narrow
    groups lie side by side in a vector, and each lane picks the input of its own group. Neither
    way multiplies by a zero of ours, so a NaN stays in its group.

    Attributes:
        problem: The convolution.
        lanes: The number of elements in a vector.
        rows: The rows of a block of registers.
        vectors: The vectors across a block of registers.
    """

    problem: Problem
    lanes: int
    rows: int = 1
    vectors: int = 1

    @classmethod
    def plan(cls, program: Program, problem: Problem, rows: int, max_rows: int = 8) -> "Panels":
        """Returns the panels that suit a product with this many ``rows``."""
        panels = cls(problem, program.lanes)
        across = ceil_div(panels._run, panels._used_lanes)
        options = {"max_rows": max_rows, "shares_loads": not panels.is_narrow}
        return cls(problem, program.lanes, *choose_block(program, rows, across, **options))  # type: ignore[arg-type]

    @property
    def is_narrow(self) -> bool:
        return has_narrow_groups(self.problem, self.lanes)

    @property
    def width(self) -> int:
        """The number of channels in a full panel."""
        return self.vectors * self._used_lanes

    @property
    def count(self) -> int:
        return (1 if self.is_narrow else self.problem.groups) * ceil_div(self._run, self.width)

    @property
    def input_slack(self) -> int:
        """How far past a pixel's last channel ``multiply`` may read."""
        return 8 * self.lanes * self.is_narrow

    def count_per_chunk(self, chunks: int) -> int:
        return ceil_div(self.count, chunks)

    def visit(self, chunk: Int = 0, chunks: int = 1) -> Iterator[Panel]:
        """Loops over the panels in one of ``chunks`` equal parts."""
        size, per_run = self.count_per_chunk(chunks), ceil_div(self._run, self.width)
        for number in loop(chunk * size, minimum((chunk + 1) * size, self.count)):
            run, index = (
                (number // per_run, number % per_run) if per_run < self.count else (0, number)
            )
            full, rest = divmod(self._run, self.width)
            if full:
                with when(index < full if rest else True):
                    yield self._describe(number, run, index, self.width)
            if rest:
                with when(index >= full if full else True):
                    yield self._describe(number, run, full, rest)

    def multiply(
        self, sums: Accumulators, panel: Panel, pixels: Sequence[tuple[View, Int]], right: View
    ) -> None:
        """Adds the product of inputs and a panel-wide row, ``right``, to ``sums``.

        Each of ``pixels`` is a staged pixel for one row of ``sums``, and which input of each group
        to take from it.
        """
        used, problem = self._used_lanes, self.problem
        values = [right[Lanes(i * used, self.lanes)] for i in range(len(panel.vectors))]
        starts = [panel.first_input + channel for _, channel in pixels]
        if not self.is_narrow:
            sums.add_outer_product(lambda row: pixels[row][0][starts[row]], values)
            return
        groups = [min(lane, used - 1) // problem.outputs for lane in range(self.lanes)]
        distances, step = [g * problem.inputs for g in groups], (groups[-1] + 1) * problem.inputs
        sums.add_product(
            lambda row, i: pixels[row][0].pick((starts[row] + i * step,), distances), values
        )

    def allocate_weights(self, program: Program, shared: bool) -> View:
        """Returns scratch for ``[panels, *window, inputs, width]``, or for one panel of that."""
        shape = (self.count if shared else 1, *self.problem.window, self.problem.inputs, self.width)
        return program.allocate(*shape, shared=shared, slack=self.lanes)

    def pack(self, to: View, weights: Input, panel: Panel) -> None:
        """Copies a panel's weights, so that the product reads them in order."""
        for tap in grid(*self.problem.window):
            source = weights.at(*tap).shift(0, panel.first_output)
            copy_matrix(to.at(*tap), source, self.problem.inputs, panel.width)

    @property
    def _run(self) -> int:
        """The number of output channels that no panel may cross the end of."""
        return self.problem.outputs * (self.problem.groups if self.is_narrow else 1)

    @property
    def _used_lanes(self) -> int:
        return self.lanes - self.lanes % self.problem.outputs * self.is_narrow

    def _describe(self, number: Int, run: Int, index: Int, width: int) -> Panel:
        problem, used = self.problem, self._used_lanes
        first = run * self._run + index * self.width
        group = index * (self.width // problem.outputs) if self.is_narrow else run
        vectors = [Lanes(first + i, min(used, width - i)) for i in range(0, width, used)]
        return Panel(number, group * problem.inputs, vectors)

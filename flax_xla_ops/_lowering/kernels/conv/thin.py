"""Convolutions with too few output channels to fill a vector, such as signal filters.

The lanes run along the inputs instead, and each result is a dot product.
"""

import operator
from collections.abc import Iterator, Sequence
from functools import partial

from flax_xla_ops._core.shapes import ceil_div
from flax_xla_ops._lowering.codegen.control import blocks, grid, loop
from flax_xla_ops._lowering.codegen.function import current_function
from flax_xla_ops._lowering.codegen.index import Int, minimum, unravel
from flax_xla_ops._lowering.codegen.program import Program
from flax_xla_ops._lowering.codegen.vector import Mask, Vector, reduce_lanes, where
from flax_xla_ops._lowering.codegen.view import Lanes, View, vectors
from flax_xla_ops._lowering.conv.problem import Problem
from flax_xla_ops._lowering.kernels.conv.gradient import plan_gradient_tiles, visit_tiles
from flax_xla_ops._lowering.kernels.conv.kernel import ConvKernel
from flax_xla_ops._lowering.kernels.conv.panels import Panels
from flax_xla_ops._lowering.kernels.expression import Input
from flax_xla_ops._lowering.kernels.matmul import Accumulators, choose_block
from flax_xla_ops._lowering.kernels.tiles import Tiling, WindowList, pad_channels


def count_taps_in_run(problem: Problem, itemsize: int) -> int:
    """Returns how many taps along the last dimension read one unbroken run of staged inputs."""
    last, channels = problem.window_dims[-1], problem.inputs
    has_gaps = last.dilation > 1 or last.input_dilation > 1 or problem.groups > 1
    return 1 if has_gaps or pad_channels(channels, itemsize) > channels else last.window


class ThinConv(ConvKernel):
    name = "thin_conv"

    def generate(self, program: Program, inputs: Sequence[Input], results: Sequence[View]) -> None:
        (x, weights), (y,), problem = inputs, results, self.problem
        program.estimate(self.estimate_cycles(program.lanes))
        itemsize, lanes = self.dtype.itemsize, program.lanes
        sizes = self.input_channels * itemsize, self.output_channels * itemsize + 16
        min_tiles = program.min_tasks
        tiling = Tiling.plan(
            problem.batch, problem.window_dims, *sizes, min_tiles=min_tiles, min_steps=8
        )
        rows, columns = choose_block(program, tiling.steps, problem.outputs)
        staged = tiling.allocate(program, self.input_channels)
        windows = WindowList(program, tiling, rows)
        run = count_taps_in_run(problem, itemsize) * problem.inputs

        shape = (self.output_channels, *problem.window, problem.inputs)
        packed = program.allocate(*shape, shared=True, slack=lanes)
        with program.stage(1):
            for output, *offset in grid(*shape[:-1]):
                for part in vectors(problem.inputs):
                    packed[(output, *offset, part)] = weights[(*offset, part, output)]

        with program.stage(tiling.count) as (number,):
            tile = tiling.get(number)
            tile.stage(staged, x, self.input_channels)
            for phase in tile.phases():
                windows.collect(tile, phase, staged, y)
                for block in windows.blocks():
                    pixels = [windows.get_window(staged, i) for i in block]
                    for group, outputs in _visit_outputs(problem, columns):
                        sums = Accumulators(rows, len(outputs))
                        for tap in phase.taps(skip_last=run > problem.inputs):
                            left = [p.at(*tap.inputs).shift(group * problem.inputs) for p in pixels]
                            for part in vectors(run):
                                right = [_load(packed.at(o, *tap.window), part) for o in outputs]
                                sums.add_outer_product(partial(_load_row, left, part), right)
                        for row, i in enumerate(block):
                            result = windows.get_result(y, i)
                            for output, total in zip(outputs, sums.get_row(row), strict=True):
                                result[output] = reduce_lanes(operator.add, total)


class ThinGradient(ConvKernel):
    name = "thin_conv_kernel_gradient"

    def generate(self, program: Program, inputs: Sequence[Input], results: Sequence[View]) -> None:
        problem, dims, lanes = self.problem, self.problem.window_dims, program.lanes
        merged = count_taps_in_run(problem, self.dtype.itemsize)
        run, window = merged * problem.inputs, (*problem.window[:-1], dims[-1].window // merged)
        count = problem.taps // merged * ceil_div(run, lanes)  # a row is one vector of one run
        height, columns = choose_block(program, count, problem.outputs)
        tiling = plan_gradient_tiles(self, dims, min_steps=96)
        block = program.allocate(height, columns, lanes)
        one_panel = Panels(problem, lanes, vectors=ceil_div(problem.outputs, lanes))
        for staged in visit_tiles(self, program, inputs, results[0], one_panel, tiling):
            for group, outputs in _visit_outputs(problem, columns):
                for first in loop(0, count, height):
                    starts = []
                    for row in (minimum(first + i, count - 1) for i in range(height)):
                        *tap, vector = unravel(row, (*window, ceil_div(run, lanes)))
                        offsets = (t * dim.dilation for t, dim in zip(tap, dims, strict=True))
                        channel = group * problem.inputs + vector * lanes
                        starts.append(staged.x.shift(0, *offsets, channel))
                    sums = Accumulators(height, len(outputs))
                    for image, *pixel in grid(*staged.tile.sizes):
                        corner = [o * dim.stride for o, dim in zip(pixel, dims, strict=True)]
                        left = [start.at(image, *corner) for start in starts]
                        right = [staged.g[(image, *pixel, output)] for output in outputs]
                        sums.add_outer_product(partial(_load_row, left, Lanes(0, lanes)), right)
                    for i in range(height):
                        for j, total in enumerate(sums.get_row(i)):
                            block[i, j, Lanes(0, lanes)] = total

                    # Lanes past the end of a run hold other taps' inputs, and are dropped here.
                    for line in loop(0, minimum(count - first, height)):
                        number, vector = unravel(
                            first + line, (problem.taps // merged, ceil_div(run, lanes))
                        )
                        for lane, k in grid(minimum(run - vector * lanes, lanes), len(outputs)):
                            row = number * run + vector * lanes + lane
                            staged.add_to_sums(row, outputs[0] + k, block[line, k, lane])


def _visit_outputs(problem: Problem, columns: int) -> Iterator[tuple[Int, list[Int]]]:
    """Loops over blocks of output channels, and yields each with its group."""
    for group in loop(0, problem.groups):
        for first, size in blocks(problem.outputs, columns):
            yield group, [group * problem.outputs + first + i for i in range(size)]


def _load_row(rows: Sequence[View], part: Lanes, row: int) -> Vector:
    return _load(rows[row], part)


def _load(view: View, part: Lanes) -> Vector:
    """Loads a whole vector and clears the surplus, which is faster than loading part of one."""
    lanes = current_function().lanes
    x = view[Lanes(part.start, lanes)]
    return x if part.size == lanes else where(Mask.first(part.size), x, 0)

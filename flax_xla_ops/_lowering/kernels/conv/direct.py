"""A convolution as a matrix product that reads its windows in place."""

from collections.abc import Callable, Sequence

from flax_xla_ops._core.shapes import ceil_div
from flax_xla_ops._lowering.codegen.control import loop
from flax_xla_ops._lowering.codegen.index import Int
from flax_xla_ops._lowering.codegen.program import Program
from flax_xla_ops._lowering.codegen.view import View
from flax_xla_ops._lowering.kernels.conv.kernel import ConvKernel
from flax_xla_ops._lowering.kernels.conv.panels import Panel, Panels
from flax_xla_ops._lowering.kernels.expression import Input
from flax_xla_ops._lowering.kernels.matmul import Accumulators
from flax_xla_ops._lowering.kernels.prefetch import Prefetcher
from flax_xla_ops._lowering.kernels.tiles import Phase, Tiling, WindowList

_CACHED_WEIGHT_BYTES = 64 << 10
_RUNS_PER_TASK = 2
_MIN_WINDOWS = 96
"""Weights that do not stay in the cache are read again for each tile, so it must be this large."""


class DirectConv(ConvKernel):
    """Each task stages one tile, and multiplies it by the weights of some panels."""

    name = "conv"

    def generate(self, program: Program, inputs: Sequence[Input], results: Sequence[View]) -> None:
        (x, weights), (y,), problem = inputs, results, self.problem
        program.estimate(self.estimate_cycles(program.lanes))
        itemsize = self.dtype.itemsize
        weight_bytes = problem.taps * problem.inputs * self.output_channels * itemsize
        is_cached = weight_bytes <= _CACHED_WEIGHT_BYTES
        min_tasks = program.min_tasks
        tiling = Tiling.plan(
            problem.batch,
            problem.window_dims,
            self.input_channels * itemsize,
            self.output_channels * itemsize * is_cached,
            min_tiles=min_tasks if is_cached else 1,
            min_steps=8 if is_cached else _MIN_WINDOWS,
        )
        panels = Panels.plan(program, problem, tiling.steps)
        chunks = count_chunks(panels, tiling.count, min_tasks)
        staged = tiling.allocate(program, self.input_channels, panels.input_slack)
        windows = WindowList(program, tiling, panels.rows)

        # With few tiles, each packs a panel just before it uses it, and so keeps it in the cache.
        is_shared = tiling.count > 2 or is_cached
        packed = panels.allocate_weights(program, is_shared)
        if is_shared:
            packers = 1 if is_cached else min(panels.count, min_tasks)
            with program.stage(packers) as (chunk,):
                for panel in panels.visit(chunk, packers):
                    panels.pack(packed.at(panel.number), weights, panel)

        def compute(phase: Phase, block: Sequence[Int], panel: Panel, ahead: Prefetcher) -> None:
            pixels = [windows.get_window(staged, number) for number in block]
            right = packed.at(panel.number * is_shared)
            sums = convolve_block(panels, phase, panel, pixels, right, ahead.advance)
            for row, number in enumerate(block):
                result = windows.get_result(y, number)
                for part, total in zip(panel.vectors, sums.get_row(row), strict=True):
                    result[part] = total

        blocks = ceil_div(tiling.steps, panels.rows) * panels.count_per_chunk(chunks)
        steps = blocks * problem.taps * problem.inputs * (not panels.is_narrow)
        runs = min(tiling.count, _RUNS_PER_TASK * min_tasks)
        with program.stage(chunks, runs) as (chunk, run):
            for number in loop(run * tiling.count // runs, (run + 1) * tiling.count // runs):
                tile = tiling.get(number)
                tile.stage(staged, x, self.input_channels)
                ahead = Prefetcher(x, tiling, number, steps)
                if is_cached:  # finishes each pixel in turn, so the output is written in order
                    for phase in tile.phases():
                        windows.collect(tile, phase, staged, y)
                        for block in windows.blocks():
                            for panel in panels.visit(chunk, chunks):
                                compute(phase, block, panel, ahead)
                    continue
                for panel in panels.visit(chunk, chunks):
                    if not is_shared:
                        panels.pack(packed.at(0), weights, panel)
                    for phase in tile.phases():
                        windows.collect(tile, phase, staged, y)
                        for block in windows.blocks():
                            compute(phase, block, panel, ahead)


def count_chunks(panels: Panels, tiles: int, min_tasks: int) -> int:
    """Returns into how many parts to split the panels, each of which stages every tile again."""
    wanted = ceil_div(min_tasks, tiles)
    # Splitting below about a hundred channels would cost more in staging than it gains in balance.
    cheap = max(panels.count * panels.width // 96, ceil_div(min_tasks // 4, tiles), 1)
    chunks = min(wanted, cheap, panels.count)
    chunks -= chunks > 2 and chunks * tiles % 2
    return ceil_div(panels.count, panels.count_per_chunk(chunks))


def convolve_block(
    panels: Panels,
    phase: Phase,
    panel: Panel,
    windows: Sequence[View],
    packed: View,
    prefetch: Callable[[], None] = lambda: None,
) -> Accumulators:
    """Returns one panel of the outputs of some staged windows."""
    sums = Accumulators(len(windows), len(panel.vectors))
    inputs, last = panels.problem.inputs, phase.dims[-1]
    # With one group and no gaps, a row of the window is one run of inputs, and so one loop.
    is_one_run = (
        last.dim.input_dilation == last.input_step == 1 and windows[0].strides[-2] == inputs
    )
    is_one_run &= not panels.is_narrow
    length = inputs * last.dim.window if is_one_run else inputs
    for tap in phase.taps(skip_last=is_one_run, unroll=3 * (inputs == 1)):
        pixels = [window.at(*tap.inputs) for window in windows]
        for channel in loop(0, length):
            right = packed.at(*tap.window, channel)
            panels.multiply(sums, panel, [(pixel, channel) for pixel in pixels], right)
            prefetch()
    return sums

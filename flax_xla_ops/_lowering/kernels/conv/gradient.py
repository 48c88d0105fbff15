"""A convolution's gradient with respect to its kernel, as a sum over tiles."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from flax_xla_ops._core.shapes import ceil_div
from flax_xla_ops._core.windows import WindowDim, WindowDims
from flax_xla_ops._lowering.codegen.control import Register, grid, loop, when
from flax_xla_ops._lowering.codegen.index import Bool, Int, minimum, unravel
from flax_xla_ops._lowering.codegen.program import Program
from flax_xla_ops._lowering.codegen.vector import Vector
from flax_xla_ops._lowering.codegen.view import Lanes, View
from flax_xla_ops._lowering.kernels.conv.kernel import ConvKernel
from flax_xla_ops._lowering.kernels.conv.panels import Panel, Panels
from flax_xla_ops._lowering.kernels.expression import Input
from flax_xla_ops._lowering.kernels.matmul import Accumulators
from flax_xla_ops._lowering.kernels.partial_sums import MAX_PARTS, PartialSums
from flax_xla_ops._lowering.kernels.prefetch import Prefetcher
from flax_xla_ops._lowering.kernels.tiles import TILE_BYTES, Polyphase, Tile, Tiling

_MIN_TASKS = 8
_CHANNELS_PER_CHUNK = 96
# Each part has a copy of the result to write and add up, which bounds their size and number.
_MAX_PARTIAL_BYTES, _MIN_PIXELS_PER_PART, _MIN_CYCLES_PER_PART = 2 << 20, 256, 60_000


@dataclass(frozen=True)
class StagedTile:
    """A tile in the cache, and the sums that it adds to.

    Attributes:
        tile: Its place and size.
        x: Its inputs, with their padding.
        g: Its cotangent, indexed by output channel. Only the panels' channels are staged.
        panels: Loops over the task's panels.
        sums: ``[taps * inputs, groups * outputs]``.
        has_sums: Whether an earlier tile has written ``sums``.
        prefetchers: To advance at each pixel of ``add_tile_directly``.
    """

    tile: Tile
    x: View
    g: View
    panels: Iterator[Panel]
    sums: View
    has_sums: Bool
    prefetchers: Sequence[Prefetcher]

    def add_to_sums(self, row: Int, columns: Int | Lanes, x: Vector) -> None:
        total = Register(x)
        with when(self.has_sums):
            total.set(x + self.sums[row, columns])
        self.sums[row, columns] = total.get()


def plan_gradient_tiles(
    kernel: ConvKernel, window_dims: WindowDims, min_steps: int, copies: float = 1
) -> Tiling:
    """Returns tiles that suit ``visit_tiles``, if each pixel takes ``copies`` times its size."""
    itemsize, channels = kernel.dtype.itemsize, kernel.output_channels
    if kernel.problem.groups == 1:
        channels = min(channels, 2 * _CHANNELS_PER_CHUNK)
    sizes = (int(copies * itemsize * count) for count in (kernel.input_channels, channels))
    batch = kernel.problem.batch
    # Each block of rows reads the tile again. Without a halo, a small one costs nothing extra.
    max_bytes = TILE_BYTES // 3 if kernel.problem.taps == 1 else TILE_BYTES
    limits = {"min_tiles": _MIN_TASKS, "min_steps": min_steps, "max_bytes": max_bytes}
    return Tiling.plan(batch, window_dims, *sizes, **limits)


def visit_tiles(
    kernel: ConvKernel,
    program: Program,
    inputs: Sequence[Input],
    result: View,
    panels: Panels,
    tiling: Tiling,
    block: int = 1,
) -> Iterator[StagedTile]:
    """Generates a kernel gradient's tasks, and loops over the tiles of each.

    A task sums over a run of tiles, for some panels. That split decides the rounding, so it
    depends only on the sizes, and never on the number of cores.

    Args:
        kernel: The kernel gradient.
        program: Gets the stages.
        inputs: The convolution's input, and the cotangent of its output.
        result: The gradient.
        panels: The panels of output channels.
        tiling: The tiles of the input.
        block: The number of outputs along each dimension that one step of ``tiling`` covers.
    """
    (x, g), problem, channels = inputs, kernel.problem, kernel.output_channels
    program.estimate(cycles := kernel.estimate_cycles(program.lanes))
    parts, chunks = _split_work(kernel, panels, tiling.count, cycles)
    width = min(channels, panels.count_per_chunk(chunks) * panels.width) if chunks > 1 else channels
    blocks = (WindowDim(d.out, block, ceil_div(d.out, block), block) for d in problem.window_dims)
    g_tiling = replace(tiling, dims=tuple(map(Polyphase, blocks)))
    staged_x = tiling.allocate(program, kernel.input_channels, panels.input_slack)
    staged_g = g_tiling.allocate(program, width)
    origin = [0] * len(tiling.extents)
    row_blocks = ceil_div(problem.taps * problem.inputs, panels.rows)
    steps = problem.pixels / tiling.count * row_blocks * panels.count_per_chunk(chunks)
    steps *= not panels.is_narrow
    partial_sums = PartialSums(program, parts, result)
    with program.stage(chunks, parts) as (chunk, part):
        first_channel = minimum(chunk * width, channels - width)
        first = part * tiling.count // parts
        for number in loop(first, (part + 1) * tiling.count // parts):
            tile = tiling.get(number)
            tile.stage(staged_x, x, kernel.input_channels)
            replace(tile, tiling=g_tiling).stage(staged_g, g.shift(*origin, first_channel), width)
            yield StagedTile(
                tile,
                staged_x,
                staged_g.shift(*origin, -first_channel),
                panels.visit(chunk, chunks),
                partial_sums.get_part(part),
                parts < tiling.count and number > first,
                [Prefetcher(a, t, number, steps) for a, t in ((x, tiling), (g, g_tiling))],
            )
    partial_sums.add_up()


def _split_work(kernel: ConvKernel, panels: Panels, tiles: int, cycles: float) -> tuple[int, int]:
    """Returns into how many parts to split the tiles, and into how many chunks the panels."""
    (result,) = kernel.results
    limits = (
        _MAX_PARTIAL_BYTES // (result.size * kernel.dtype.itemsize),
        kernel.problem.pixels // _MIN_PIXELS_PER_PART,
        int(cycles // _MIN_CYCLES_PER_PART),
    )
    if kernel.problem.groups > 1:  # chunks would stage every group's input again
        parts = max(min(limits[:2]), 2)
        parts, chunks = max(1, min(tiles, MAX_PARTS, parts, limits[2])), 1
    else:
        parts = max(1, min(tiles, MAX_PARTS, *limits))
        chunks = ceil_div(kernel.output_channels, 2 * _CHANNELS_PER_CHUNK)
        if parts < _MIN_TASKS:
            chunks = max(kernel.output_channels // _CHANNELS_PER_CHUNK, 2 // parts, 1)
            chunks += chunks * parts % 2 * (parts == 1)
    if parts > 2:  # equal runs of tiles, and if possible an even number of them
        parts = ceil_div(tiles, ceil_div(tiles, parts))
        parts -= parts < 2 * _MIN_TASKS and parts * chunks % 2
    return parts, ceil_div(panels.count, panels.count_per_chunk(min(chunks, panels.count)))


class DirectGradient(ConvKernel):
    """A matrix product with a row for each tap and input channel, summed over the pixels."""

    name = "conv_kernel_gradient"

    def generate(self, program: Program, inputs: Sequence[Input], results: Sequence[View]) -> None:
        rows = self.problem.taps * self.problem.inputs
        # When one block holds every row, their addresses are constants and need no registers.
        panels = Panels.plan(program, self.problem, rows, max_rows=rows if rows <= 12 else 8)
        tiling = plan_gradient_tiles(self, self.problem.window_dims, min_steps=96)
        for staged in visit_tiles(self, program, inputs, results[0], panels, tiling):
            for panel in staged.panels:
                add_tile_directly(panels, panel, staged, staged.tile.sizes)


def add_tile_directly(
    panels: Panels, panel: Panel, staged: StagedTile, pixels: Sequence[Int]
) -> None:
    """Adds the gradient from a tile with this many images and outputs along each dimension."""
    problem, dims = panels.problem, panels.problem.window_dims
    count = problem.taps * problem.inputs
    g = staged.g.shift(*[0] * len(pixels), panel.first_output)
    for first in loop(0, count, panels.rows):
        # A short last block repeats the last row, and so writes the same sums again.
        rows = [first + i for i in range(panels.rows)]
        rows = [minimum(row, count - 1) for row in rows] if count % panels.rows else rows
        sums = Accumulators(len(rows), len(panel.vectors))
        with when(staged.has_sums):
            for row, registers in zip(rows, sums.registers, strict=True):
                for part, register in zip(panel.vectors, registers, strict=True):
                    register.set(staged.sums[row, part])
        starts = []
        for row in rows:
            *tap, channel = unravel(row, (*problem.window, problem.inputs))
            offsets = (t * dim.dilation for t, dim in zip(tap, dims, strict=True))
            starts.append(staged.x.shift(0, *offsets, channel))
        for image, *output in grid(*pixels):
            corner = [o * dim.stride for o, dim in zip(output, dims, strict=True)]
            left = [(start.at(image, *corner), 0) for start in starts]
            panels.multiply(sums, panel, left, g.at(image, *output))
            for prefetcher in staged.prefetchers:
                prefetcher.advance()
        for i, row in enumerate(rows):
            for part, total in zip(panel.vectors, sums.get_row(i), strict=True):
                staged.sums[row, part] = total

"""Winograd's kernels, for two spatial dimensions, one group, and no stride or dilation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from flax_xla_ops._core.shapes import round_up
from flax_xla_ops._lowering.codegen.control import Counter, loop, when
from flax_xla_ops._lowering.codegen.index import Int, minimum, select
from flax_xla_ops._lowering.codegen.program import Program
from flax_xla_ops._lowering.codegen.target import CACHE_LINE
from flax_xla_ops._lowering.codegen.vector import Vector
from flax_xla_ops._lowering.codegen.view import Lanes, View, vectors
from flax_xla_ops._lowering.kernels.conv.direct import convolve_block, count_chunks
from flax_xla_ops._lowering.kernels.conv.gradient import (
    StagedTile,
    add_tile_directly,
    plan_gradient_tiles,
    visit_tiles,
)
from flax_xla_ops._lowering.kernels.conv.kernel import ConvKernel
from flax_xla_ops._lowering.kernels.conv.panels import Panel, Panels
from flax_xla_ops._lowering.kernels.conv.winograd.exactness import (
    InputCheck,
    are_all_round,
    are_weights_unsafe,
)
from flax_xla_ops._lowering.kernels.conv.winograd.transforms import Transforms, transform
from flax_xla_ops._lowering.kernels.expression import Input
from flax_xla_ops._lowering.kernels.matmul import Accumulators
from flax_xla_ops._lowering.kernels.tiles import Phase, Polyphase, Tile, Tiling, pad_channels

_INPUTS_PER_PASS = 48
"""A kernel gradient transforms back this many input channels at a time, while they are cached."""


class _Patch(NamedTuple):
    """One patch of a tile: its first staged input, its first output, and how many outputs exist."""

    number: Int
    corner: tuple[Int, ...]
    output: tuple[Int, ...]
    rows: Int
    columns: Int


@dataclass(frozen=True)
class _WinogradKernel(ConvKernel):
    transforms: Transforms

    def _allocate_points(self, program: Program, rows: int, columns: int, panels: int = 0) -> View:
        """Returns ``[points, rows, columns]``, or if ``panels`` is given, a shared one for each."""
        line, points = CACHE_LINE // self.dtype.itemsize, self.transforms.size**2
        plane = (
            round_up(rows * columns, 2 * line) + line
        )  # odd, so that the planes share no cache set
        flat = program.allocate(panels or 1, points, plane, shared=panels > 0, slack=4 * line)
        return View(flat.buffer, (*flat.strides[: 1 if panels else 0], plane, columns, 1))

    def _allocate_square(self, program: Program) -> View:
        return program.allocate(self.transforms.size, self.transforms.size, program.lanes)

    def _visit_patches(self, tile: Tile) -> Iterator[_Patch]:
        block, counter = self.transforms.block, Counter()
        for phase in tile.phases():
            for corner, (image, *steps) in tile.windows(phase):
                number, output = counter.get(), [step * block for step in steps]
                rows, columns = (
                    minimum(dim.out - first, block) if dim.out % block else block
                    for dim, first in zip(self.problem.window_dims, output, strict=True)
                )
                yield _Patch(number, corner, (image, *output), rows, columns)
                counter.set(number + 1)

    def _evaluate(self, matrix: object, source: View, to: View, width: int, square: View) -> None:
        """Transforms ``source[i, j, channels]`` into ``to[point, channels]``, in whole vectors."""
        size, lanes = self.transforms.size, square.strides[1]
        for start in loop(0, width, lanes):
            part = Lanes(start, lanes)

            def write(i: Int, j: int, value: Vector, part: Lanes = part) -> None:
                to[i * size + j, part] = value

            transform(matrix, lambda i, j, part=part: source[i, j, part], write, square)  # type: ignore[arg-type,misc]

    def _allocate_inputs(self, program: Program, patches: int) -> View:
        channels = pad_channels(round_up(self.input_channels, program.lanes), self.dtype.itemsize)
        return self._allocate_points(program, patches, channels)


class WinogradConv(_WinogradKernel):
    """Each task transforms one tile, then for each panel multiplies and transforms back."""

    name = "winograd_conv"

    def generate(self, program: Program, inputs: Sequence[Input], results: Sequence[View]) -> None:
        (x, weights), (y,), problem, transforms = inputs, results, self.problem, self.transforms
        program.estimate(self.estimate_cycles(program.lanes) / 2)
        min_tasks = program.min_tasks
        # Each tile reads all the transformed weights, so wide layers need large tiles.
        min_steps = max(12, min(problem.outputs // 3, 96))
        patches, channels = transforms.to_patches(problem.window_dims), problem.inputs
        sizes = 3 * channels * self.dtype.itemsize, 0
        tiling = Tiling.plan(
            problem.batch, patches, *sizes, min_tiles=min_tasks, min_steps=min_steps
        )
        panels = Panels.plan(program, problem, tiling.steps)
        chunks = count_chunks(panels, tiling.count, min(min_tasks, 2 * program.threads))
        rows = round_up(tiling.steps, panels.rows)
        staged, square = tiling.allocate(program, channels), self._allocate_square(program)
        at_points = self._allocate_inputs(program, rows)
        products = self._allocate_points(program, rows, panels.width)
        check = InputCheck(program, tiling, transforms)
        unsafe_patches = program.allocate(rows, dtype="int64")

        is_shared = tiling.count > 2
        packed = panels.allocate_weights(program, is_shared)
        all_weights = self._allocate_points(
            program, channels, panels.width, panels.count * is_shared
        )
        unsafe_panels = program.allocate(panels.count, dtype="int64", shared=is_shared)

        def get_weights(panel: Panel) -> tuple[View, View]:
            if is_shared:
                return packed.at(panel.number), all_weights.at(panel.number)
            return packed.at(0), all_weights

        def prepare_weights(panel: Panel) -> None:
            plain, transformed = get_weights(panel)
            panels.pack(plain, weights, panel)
            matrix = View(plain.buffer, plain.strides[-2:], plain.offset)
            count = problem.taps * channels
            is_unsafe = are_weights_unsafe(matrix, count, panel.width, self.result_dtype)
            unsafe_panels.store_index(panel.number, value=select(is_unsafe, 1, 0))
            for channel in loop(0, channels):
                source, to = plain.take(2, channel), transformed.take(1, channel)
                self._evaluate(transforms.of_kernel, source, to, panel.width, square)

        if is_shared:
            with program.stage(packers := min(panels.count, min_tasks)) as (chunk,):
                for panel in panels.visit(chunk, packers):
                    prepare_weights(panel)

        with program.stage(chunks, tiling.count) as (chunk, number):
            tile = tiling.get(number)
            tile.stage(staged, x, channels)
            check.measure(tile, staged, channels)
            for patch in self._visit_patches(tile):
                is_unsafe = check.is_unsafe(patch.corner, patch.rows, patch.columns)
                unsafe_patches.store_index(patch.number, value=select(is_unsafe, 1, 0))
                source, to = staged.shift(*patch.corner).at(0), at_points.take(1, patch.number)
                self._evaluate(transforms.of_input, source, to, channels, square)
            for panel in panels.visit(chunk, chunks):
                if not is_shared:
                    prepare_weights(panel)
                plain, transformed = get_weights(panel)
                panel_flag = unsafe_panels.load_index(panel.number)
                with when(panel_flag < 1):
                    self._multiply(panels, panel, tile, at_points, transformed, products)
                for patch in self._visit_patches(tile):
                    flags = panel_flag + unsafe_patches.load_index(patch.number)
                    result = y.shift(*patch.output, panel.first_output).at(0)
                    with when(flags < 1):
                        self._interpolate(patch, products, result, panel.width, square)
                    with when(flags > 0):
                        self._convolve_directly(panels, panel, patch, staged, plain, result)

    def _multiply(
        self, panels: Panels, panel: Panel, tile: Tile, left: View, right: View, products: View
    ) -> None:
        for point in loop(0, self.transforms.size**2):
            for first in loop(0, tile.steps, panels.rows):
                sums = Accumulators(panels.rows, len(panel.vectors))
                rows = [left.at(point, first + i) for i in range(panels.rows)]
                for channel in loop(0, self.problem.inputs):
                    panels.multiply(
                        sums, panel, [(row, channel) for row in rows], right.at(point, channel)
                    )
                sums.store(products.at(point).shift(first))

    def _interpolate(
        self, patch: _Patch, products: View, result: View, width: int, square: View
    ) -> None:
        size, lanes = self.transforms.size, square.strides[1]
        for part in vectors(width):

            def read(i: Int, j: Int, part: Lanes = part) -> Vector:
                return products[i * size + j, patch.number, Lanes(part.start, lanes)]

            def write(i: Int, j: int, value: Vector, part: Lanes = part) -> None:
                with when(j == 0 or j < patch.columns):
                    result[i, j, part] = value

            transform(self.transforms.of_output.T, read, write, square, patch.rows)

    def _convolve_directly(
        self, panels: Panels, panel: Panel, patch: _Patch, staged: View, weights: View, result: View
    ) -> None:
        phase = Phase(tuple(map(Polyphase, self.problem.window_dims)), (0, 0))
        columns = [minimum(j, patch.columns - 1) for j in range(self.transforms.block)]
        for row in loop(0, patch.rows):
            windows = [staged.shift(*patch.corner).at(0).shift(row, j) for j in columns]
            sums = convolve_block(panels, phase, panel, windows, weights)
            for i, column in enumerate(columns):
                for part, total in zip(panel.vectors, sums.get_row(i), strict=True):
                    result[row, column, Lanes(part.start - panel.first_output, part.size)] = total


class WinogradGradient(_WinogradKernel):
    """Transforms each tile and its cotangent, sums their products, and transforms that back."""

    name = "winograd_kernel_gradient"

    def generate(self, program: Program, inputs: Sequence[Input], results: Sequence[View]) -> None:
        problem, transforms, channels = self.problem, self.transforms, self.problem.inputs
        panels = Panels.plan(program, problem, min(channels, _INPUTS_PER_PASS))
        patches = transforms.to_patches(problem.window_dims)
        tiling = plan_gradient_tiles(self, patches, min_steps=40, copies=3)
        square, check = self._allocate_square(program), InputCheck(program, tiling, transforms)
        at_points = self._allocate_inputs(program, tiling.steps)
        g_at_points = self._allocate_points(program, tiling.steps, panels.width)
        per_pass = round_up(min(channels, _INPUTS_PER_PASS), panels.rows)
        products = self._allocate_points(program, per_pass, panels.width)
        block = transforms.block
        for staged in visit_tiles(self, program, inputs, results[0], panels, tiling, block):
            tile = staged.tile
            bits = check.measure(tile, staged.x, channels)
            flags = Counter(select(are_all_round(bits, self.result_dtype), 1, 0))
            for patch in self._visit_patches(tile):
                is_unsafe = check.is_unsafe(patch.corner, patch.rows, patch.columns)
                flags.set(select(is_unsafe, 1, flags.get()))
                source, to = staged.x.shift(*patch.corner).at(0), at_points.take(1, patch.number)
                self._evaluate(transforms.of_input, source, to, channels, square)
            for panel in staged.panels:
                with when(flags.get() > 0):
                    dims = zip(problem.window_dims, tile.starts[1:], tile.sizes[1:], strict=True)
                    outputs = (minimum(n * block, dim.out - i * block) for dim, i, n in dims)
                    add_tile_directly(panels, panel, staged, (tile.sizes[0], *outputs))
                with when(flags.get() < 1):
                    for patch in self._visit_patches(tile):
                        source = staged.g.shift(*patch.corner, panel.first_output).at(0)
                        to = g_at_points.take(1, patch.number)
                        self._evaluate(transforms.of_output, source, to, panel.width, square)
                    for first in loop(0, channels, per_pass):
                        count = minimum(channels - first, per_pass)
                        left = at_points.shift(0, 0, first)
                        self._multiply(panels, panel, tile, left, g_at_points, products, count)
                        for i in loop(0, count):
                            self._add(staged, panel, first + i, products.take(1, i), square)

    def _multiply(
        self,
        panels: Panels,
        panel: Panel,
        tile: Tile,
        left: View,
        right: View,
        products: View,
        count: Int,
    ) -> None:
        for point in loop(0, self.transforms.size**2):
            for first in loop(0, count, panels.rows):
                sums = Accumulators(panels.rows, len(panel.vectors))
                for patch in loop(0, tile.steps):
                    rows = [(left.at(point, patch), first + i) for i in range(panels.rows)]
                    panels.multiply(sums, panel, rows, right.at(point, patch))
                sums.store(products.at(point).shift(first))

    def _add(
        self, staged: StagedTile, panel: Panel, channel: Int, products: View, square: View
    ) -> None:
        size, window, lanes = self.transforms.size, self.transforms.window, square.strides[1]
        for part in vectors(panel.width):

            def read(i: Int, j: Int, part: Lanes = part) -> Vector:
                return products[i * size + j, Lanes(part.start, lanes)]

            def write(i: Int, j: int, value: Vector, part: Lanes = part) -> None:
                row = (i * window + j) * self.problem.inputs + channel
                staged.add_to_sums(row, Lanes(panel.first_output + part.start, part.size), value)

            transform(self.transforms.of_kernel.T, read, write, square)

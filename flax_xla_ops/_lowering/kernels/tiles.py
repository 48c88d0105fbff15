"""Splits a sliding-window op into tiles, and copies the inputs of each into the cache."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from flax_xla_ops._core.shapes import ceil_div
from flax_xla_ops._core.windows import WindowDim, WindowDims
from flax_xla_ops._lowering.codegen.control import Counter, grid, loop
from flax_xla_ops._lowering.codegen.index import Int, look_up, maximum, minimum, select, unravel
from flax_xla_ops._lowering.codegen.program import Program
from flax_xla_ops._lowering.codegen.target import CACHE_LINE
from flax_xla_ops._lowering.codegen.view import View
from flax_xla_ops._lowering.kernels.copy import copy_matrix, fill_rows
from flax_xla_ops._lowering.kernels.expression import Input

TILE_BYTES = 192 << 10
"""A tile's inputs and outputs together should stay in a core's second-level cache."""


class Polyphase:
    """One dimension's windows, without the zeros of its input dilation.

    Output ``phase + step * period`` reads, at tap ``first_tap[phase] + i * tap_step``, the input
    ``origin + first_input[phase] + step * advance + i * input_step``, for each ``i`` below
    ``num_taps[phase]``. With no input dilation there is one phase, and steps are outputs.
    """

    def __init__(self, dim: WindowDim) -> None:
        self.dim, self.period, self.advance = dim, dim.period, dim.inputs_per_period
        self.steps = ceil_div(dim.out, dim.period)
        common = math.gcd(dim.input_dilation, dim.dilation)
        self.tap_step, self.input_step = dim.input_dilation // common, dim.dilation // common
        reads = [self._find_reads(phase) for phase in range(dim.num_phases)]
        self.origin = min((first for _, first, count in reads if count), default=0)
        self.first_tap = tuple(tap for tap, _, _ in reads)
        self.first_input = tuple(first - self.origin if count else 0 for _, first, count in reads)
        self.num_taps = tuple(count for _, _, count in reads)
        pairs = zip(self.first_input, self.num_taps, strict=True)
        self._reach = max(first + max(count - 1, 0) * self.input_step + 1 for first, count in pairs)

    def span(self, steps: Int) -> Int:
        """Returns how many inputs, padding included, this many steps cover."""
        return (steps - 1) * self.advance + self._reach

    def _find_reads(self, phase: int) -> tuple[int, int, int]:
        dim = self.dim
        for tap in range(min(dim.window, self.tap_step)):
            position = phase * dim.stride + tap * dim.dilation - dim.low
            if position % dim.input_dilation == 0:
                count = ceil_div(dim.window - tap, self.tap_step)
                return tap, position // dim.input_dilation, count
        return 0, 0, 0


@dataclass(frozen=True)
class Tiling:
    """Equal boxes of ``extents``, over the batch and the steps along each spatial dimension."""

    batch: int
    dims: tuple[Polyphase, ...]
    extents: tuple[int, ...]

    @classmethod
    def plan(
        cls,
        batch: int,
        window_dims: WindowDims,
        input_bytes: int,
        output_bytes: int,
        *,
        min_tiles: int,
        min_steps: int = 1,
        max_bytes: int = TILE_BYTES,
    ) -> "Tiling":
        """Returns the largest tiles that fit the cache, if there are ``min_tiles`` of them.

        The bytes are those of one pixel. No tile is split further than ``min_steps``.
        """
        dims = tuple(map(Polyphase, window_dims))
        tiling = cls(batch, dims, (batch, *(dim.steps for dim in dims)))
        phases = math.prod(dim.dim.num_phases for dim in dims)
        while tiling.steps > 1:
            size = math.prod(tiling.input_shape) * input_bytes
            size += tiling.steps * phases * output_bytes
            smaller = tiling._shrink()
            is_fine = size <= max_bytes and tiling.count >= min_tiles
            # The last tiles leave threads idle unless there are many, or an even number.
            is_balanced = tiling.count >= 8 * min_tiles or tiling.count % min(min_tiles, 2) == 0
            if (is_fine and is_balanced) or smaller.steps < min_steps:
                break
            tiling = smaller
        return tiling

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        return self.batch, *(dim.steps for dim in self.dims)

    @cached_property
    def grid(self) -> tuple[int, ...]:
        return tuple(map(ceil_div, self.sizes, self.extents))

    @property
    def count(self) -> int:
        return math.prod(self.grid)

    @property
    def steps(self) -> int:
        """The number of windows in one phase of a full tile."""
        return math.prod(self.extents)

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The pixels that a full tile reads."""
        spans = (dim.span(steps) for dim, steps in zip(self.dims, self.extents[1:], strict=True))
        return self.extents[0], *map(int, spans)  # type: ignore[arg-type]

    def allocate(self, program: Program, channels: int, slack: int = 0) -> View:
        """Returns scratch for one tile's inputs."""
        width = pad_channels(channels, program.dtype.itemsize)
        return program.allocate(*self.input_shape, width, slack=program.lanes + slack)

    def get(self, number: Int) -> "Tile":
        starts = tuple(i * n for i, n in zip(unravel(number, self.grid), self.extents, strict=True))
        sizes = tuple(
            minimum(total - start, extent) if total % extent else extent
            for start, extent, total in zip(starts, self.extents, self.sizes, strict=True)
        )
        return Tile(self, starts, sizes)

    def _shrink(self) -> "Tiling":
        """Splits the batch first, then where it adds the least halo, but keeps rows long."""
        extents = list(self.extents)
        overlaps = [max(int(dim.span(1)) / dim.advance - 1, 0.01) for dim in self.dims]  # type: ignore[arg-type]
        overlaps[-1] = 2 * overlaps[-1] + 2
        scores = [(n - 1) / overlap for n, overlap in zip(extents[1:], overlaps, strict=True)]
        dim = 0 if extents[0] > 1 else 1 + scores.index(max(scores))
        parts = ceil_div(self.sizes[dim], extents[dim] - 1 - extents[dim] // 8)
        extents[dim] = ceil_div(self.sizes[dim], parts)
        return Tiling(self.batch, self.dims, tuple(extents))


def pad_channels(channels: int, itemsize: int) -> int:
    """Adds a cache line where a power of two would map all pixels to a few of the cache's sets."""
    line = CACHE_LINE // itemsize
    return channels + line * (channels % (4 * line) == 0)


class Tap(NamedTuple):
    """A position in the window, and that of its input relative to the first tap's."""

    window: tuple[Int, ...]
    inputs: tuple[Int, ...]


@dataclass(frozen=True)
class Phase:
    """The outputs of a tile that share their taps."""

    dims: tuple[Polyphase, ...]
    numbers: tuple[Int, ...]

    def taps(self, skip_last: bool = False, unroll: int = 0) -> Iterator[Tap]:
        """Loops over the taps. A last dimension of at most ``unroll`` of them is unrolled.

        With ``skip_last``, it visits only the first tap along the last dimension.
        """
        pairs = list(zip(self.dims, self.numbers, strict=True))
        *counts, last = (look_up(dim.num_taps, phase) for dim, phase in pairs)
        firsts = [look_up(dim.first_tap, phase) for dim, phase in pairs]
        for outer in grid(*counts):
            is_short = isinstance(last, int) and last <= unroll
            for inner in [0] if skip_last else range(last) if is_short else loop(0, last):  # type: ignore[arg-type]
                steps = list(zip(self.dims, firsts, (*outer, inner), strict=True))
                yield Tap(
                    tuple(first + i * dim.tap_step for dim, first, i in steps),
                    tuple(i * dim.input_step for dim, _, i in steps),
                )


@dataclass(frozen=True)
class Tile:
    """One box of a ``Tiling``. At the far edges its ``sizes`` are less than the extents."""

    tiling: Tiling
    starts: tuple[Int, ...]
    sizes: tuple[Int, ...]

    @property
    def steps(self) -> Int:
        """The number of windows in one phase."""
        return math.prod(self.sizes)  # type: ignore[type-var]

    @property
    def input_shape(self) -> tuple[Int, ...]:
        """The pixels that it reads."""
        pairs = zip(self.tiling.dims, self.sizes[1:], strict=True)
        return self.sizes[0], *(dim.span(steps) for dim, steps in pairs)

    def stage(self, to: View, source: Input, channels: int, padding: float = 0.0) -> None:
        """Copies the pixels that this tile reads from ``source``, with their padding."""
        dims = self.tiling.dims
        *firsts, first = (d.origin + i * d.advance for d, i in zip(dims, self.starts[1:]))  # noqa: B905
        _, *spans, span = self.input_shape
        *has_padding, pads_rows = (
            dim.origin < 0 or dim.origin + dim.span(dim.steps) > dim.dim.size for dim in dims
        )
        left: Int = 0
        right = span
        if pads_rows:
            left = minimum(maximum(-first, 0), span)
            right = maximum(minimum(dims[-1].dim.size - first, span), left)
        for image, *outer in grid(self.sizes[0], *spans):
            rows = [start + i for start, i in zip(firsts, outer, strict=True)]
            end = right
            for dim, row, is_padded in zip(dims, rows, has_padding, strict=False):
                end = select((row >= 0) & (row < dim.dim.size), end, left) if is_padded else end
            line = to.at(image, *outer)
            fill_rows(line, left, padding)
            pixels = source.at(self.starts[0] + image, *rows).shift(first + left)
            copy_matrix(line.shift(left), pixels, end - left, channels)
            fill_rows(line.shift(end), span - end, padding)

    def phases(self) -> Iterator[Phase]:
        dims = self.tiling.dims
        return (Phase(dims, numbers) for numbers in grid(*(len(dim.num_taps) for dim in dims)))

    def windows(self, phase: Phase) -> Iterator[tuple[tuple[Int, ...], tuple[Int, ...]]]:
        """Loops over the windows. Yields each one's first staged input, and its output."""
        dims = list(zip(phase.dims, phase.numbers, self.starts[1:], strict=True))
        counts = [
            minimum(size, (dim.dim.out - number + dim.period - 1) // dim.period - start)
            if dim.dim.out % dim.period
            else size
            for (dim, number, start), size in zip(dims, self.sizes[1:], strict=True)
        ]
        firsts = [look_up(dim.first_input, number) for dim, number, _ in dims]
        for image, *steps in grid(self.sizes[0], *counts):
            inputs = (first + i * d.advance for (d, _, _), first, i in zip(dims, firsts, steps))  # noqa: B905
            outputs = (p + (start + i) * d.period for (d, p, start), i in zip(dims, steps))  # noqa: B905
            yield (image, *inputs), (self.starts[0] + image, *outputs)


class WindowList:
    """The windows of one phase of a tile, listed so that a block of them can span several rows.

    Args:
        program: Provides the list's memory.
        tiling: The tiles that it serves.
        rows: The number of windows in a block.
    """

    def __init__(self, program: Program, tiling: Tiling, rows: int) -> None:
        self._entries, self._rows = program.allocate(tiling.steps + rows, 2, dtype="int64"), rows
        self.count: Int = 0

    def collect(self, tile: Tile, phase: Phase, staged: View, y: View) -> None:
        """Lists where each window starts in ``staged``, and where its result goes in ``y``."""
        counter = Counter()
        for inputs, output in tile.windows(phase):
            number = counter.get()
            self._entries.store_index(number, 0, value=staged.locate(*inputs))
            self._entries.store_index(number, 1, value=y.locate(*output))
            counter.set(number + 1)
        self.count = counter.get()
        # A short last block repeats the last window, and so writes the same result again.
        last = maximum(self.count - 1, 0)
        for extra, side in grid(self._rows - 1, 2):
            value = self._entries.load_index(last, side)
            self._entries.store_index(self.count + extra, side, value=value)

    def blocks(self) -> Iterator[Sequence[Int]]:
        """Loops over blocks of windows, and yields their numbers."""
        for first in loop(0, self.count, self._rows):
            yield [first + row for row in range(self._rows)]

    def get_window(self, staged: View, number: Int) -> View:
        """Returns ``[*window, channels]``."""
        return staged.advance(self._entries.load_index(number, 0)).at(0)

    def get_result(self, y: View, number: Int) -> View:
        """Returns ``[channels]``."""
        return y.advance(self._entries.load_index(number, 1)).at(*[0] * (len(y.strides) - 1))

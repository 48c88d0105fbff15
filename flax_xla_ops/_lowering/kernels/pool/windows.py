"""Visits every tap of each window, for its sum, its extreme, or where that extreme is."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import jax
import numpy as np

from flax_xla_ops._core.windows import WindowDims, tap_count
from flax_xla_ops._lowering.codegen.control import Register
from flax_xla_ops._lowering.codegen.program import Program
from flax_xla_ops._lowering.codegen.vector import Vector, extreme, where
from flax_xla_ops._lowering.codegen.view import View, row_major_strides, vector_blocks
from flax_xla_ops._lowering.kernels.call import Kernel
from flax_xla_ops._lowering.kernels.expression import Input
from flax_xla_ops._lowering.kernels.tiles import Tiling
from flax_xla_ops._lowering.portable.pool import tap_dtype

Reduction: TypeAlias = Literal["extreme", "argmax", "gather", "scatter"]


@dataclass(frozen=True)
class WindowPool(Kernel):
    """Each task stages one tile, and reduces its windows a few vectors of channels at a time.

    A gather or scatter sums its windows. Given an argmax too, it sums only the selected taps.
    """

    name = "pool"

    reduction: Reduction
    batch: int
    window_dims: WindowDims
    channels: int
    operand_dtype: np.dtype
    largest: bool
    nan_wins: bool

    @property
    def fuses(self) -> bool:
        # Users find peaks by ``max_pool(x) == x``, so ``x`` must not be rounded in two ways.
        return self.reduction in ("gather", "scatter")

    @property
    def results(self) -> list[jax.ShapeDtypeStruct]:
        shape = (self.batch, *(dim.out for dim in self.window_dims), self.channels)
        dtype = tap_dtype(self.window_dims) if self.reduction == "argmax" else self.operand_dtype
        return [jax.ShapeDtypeStruct(shape, dtype)]

    def generate(self, program: Program, inputs: Sequence[Input], results: Sequence[View]) -> None:
        (_, *argmax), (y,), dims, channels = inputs, results, self.window_dims, self.channels
        taps = tap_count(dims) / math.prod(dim.input_dilation for dim in dims)
        program.estimate(y.buffer.size * (2 * taps + 4) / min(channels, program.lanes))
        pixel_bytes = channels * self.dtype.itemsize
        tiling = Tiling.plan(
            self.batch, dims, pixel_bytes * len(inputs), pixel_bytes, min_tiles=program.min_tasks
        )
        is_scatter = self.reduction == "scatter"
        staged = [tiling.allocate(program, channels) for _ in inputs[: 1 + is_scatter]]
        strides = row_major_strides([dim.window for dim in dims])
        with program.stage(tiling.count) as (number,):
            tile = tiling.get(number)
            for to, source in zip(staged, inputs, strict=False):
                tile.stage(to, source, channels, self._identity)
            for phase in tile.phases():
                for corner, output in tile.windows(phase):
                    for block in vector_blocks(channels, 4):
                        states = [(Register(self._identity), Register()) for _ in block]
                        for tap in phase.taps():
                            index = sum(i * n for i, n in zip(tap.window, strides, strict=True))
                            index = tap_count(dims) - 1 - index if is_scatter else index
                            pixel = [a.shift(*corner).at(0, *tap.inputs) for a in staged]
                            choices: Sequence[View | Input] = pixel[1:]
                            choices = choices or [a.at(*output) for a in argmax]
                            tap_number = Vector.from_index(index)
                            for part, state in zip(block, states, strict=True):
                                value = pixel[0][part]
                                for chosen in choices:
                                    value = where(chosen[part].equals(tap_number), value, 0)
                                self._update(*state, value, tap_number)
                        for part, state in zip(block, states, strict=True):
                            y[(*output, part)] = state[self.reduction == "argmax"].get()

    @property
    def _identity(self) -> float:
        if self.reduction in ("gather", "scatter"):
            return 0.0
        return -np.inf if self.largest else np.inf

    def _update(self, total: Register, argmax: Register, value: Vector, tap: Vector) -> None:
        best = total.get()
        if self.reduction == "extreme":
            total.set(extreme(best, value, self.largest))
        elif self.reduction == "argmax":  # by the rule of the portable find_argmax
            stays = best >= value if self.largest else best <= value
            stays = stays | best.is_nan() if self.nan_wins else stays
            total.set(where(stays, best, value))
            argmax.set(where(stays, argmax.get(), tap))
        else:
            total.set(best + value)

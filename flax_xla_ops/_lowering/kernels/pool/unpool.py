"""A max pool's gradient, in time that does not depend on the window's size."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np

from flax_xla_ops._core.shapes import ceil_div
from flax_xla_ops._core.windows import WindowDims
from flax_xla_ops._lowering.codegen.control import grid, loop, when
from flax_xla_ops._lowering.codegen.index import Bool, minimum, unravel
from flax_xla_ops._lowering.codegen.program import Program
from flax_xla_ops._lowering.codegen.view import View
from flax_xla_ops._lowering.kernels.call import Kernel
from flax_xla_ops._lowering.kernels.expression import Input

_CHANNELS_PER_TASK = 16


@dataclass(frozen=True)
class Unpool(Kernel):
    """Adds each cotangent to the input that its argmax names. A task owns an image's channels."""

    name = "unpool"

    batch: int
    window_dims: WindowDims
    channels: int
    operand_dtype: np.dtype

    @property
    def results(self) -> list[jax.ShapeDtypeStruct]:
        shape = (self.batch, *(dim.size for dim in self.window_dims), self.channels)
        return [jax.ShapeDtypeStruct(shape, self.dtype)]

    def generate(self, program: Program, inputs: Sequence[Input], results: Sequence[View]) -> None:
        (g, argmax), (dx,), dims = inputs, results, self.window_dims
        program.estimate(8 * dx.buffer.size)
        blocks = ceil_div(self.channels, _CHANNELS_PER_TASK)
        with program.stage(blocks, self.batch) as (block, image):
            first = block * _CHANNELS_PER_TASK
            end = minimum(first + _CHANNELS_PER_TASK, self.channels)
            for pixel in grid(*(dim.size for dim in dims)):
                for channel in loop(first, end):
                    dx[(image, *pixel, channel)] = 0
            for output in grid(*(dim.out for dim in dims)):
                for channel in loop(first, end):
                    number = argmax[(image, *output, channel)].to_index()
                    taps = zip(dims, output, unravel(number, tuple(d.window for d in dims)))  # noqa: B905
                    source = [o * d.stride + tap * d.dilation - d.low for d, o, tap in taps]
                    is_input: Bool = True
                    for dim, i in zip(dims, source, strict=True):
                        is_input = is_input & (i >= 0) & (i < dim.size)
                    with when(is_input):
                        position = (image, *source, channel)
                        dx[position] = dx[position] + g[(image, *output, channel)]

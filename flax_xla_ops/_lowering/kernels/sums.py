"""Sums over every dimension but the channels, for norms' statistics and biases' gradients."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np

from flax_xla_ops._core.shapes import ceil_div
from flax_xla_ops._lowering.codegen.control import Register, loop, when
from flax_xla_ops._lowering.codegen.index import minimum, unravel
from flax_xla_ops._lowering.codegen.program import Program
from flax_xla_ops._lowering.codegen.target import Target
from flax_xla_ops._lowering.codegen.view import View, vector_blocks
from flax_xla_ops._lowering.kernels.call import Kernel, find_compute_dtype
from flax_xla_ops._lowering.kernels.expression import Input
from flax_xla_ops._lowering.kernels.partial_sums import MAX_PARTS, PartialSums

_MIN_ELEMENTS = 1 << 13
"""XLA is as fast on fewer, and compiles them sooner."""
_ELEMENTS_PER_PART = 1 << 15
_ELEMENTS_PER_RUN, _MAX_RUN = 4096, 64
"""A run of pixels is summed in registers. Adding runs, and then parts, keeps the rounding small."""


def sum_with_kernel(
    *arrays: jax.Array, dims: tuple[int, ...], target: Target
) -> list[jax.Array] | None:
    """Sums equally shaped arrays over ``dims``, or returns ``None`` if no kernel takes them."""
    shape, dtype = arrays[0].shape, arrays[0].dtype
    kept = len(shape) - len(dims)
    channels = math.prod(shape[len(dims) :])
    if not dims or not kept or dims != tuple(range(len(dims))):
        return None
    if math.prod(shape) < _MIN_ELEMENTS:
        return None
    if find_compute_dtype(dtype) != dtype or channels < 4:
        return None
    # The first dimension stays apart, so that a value for each example can still be fused.
    images = shape[0] if len(dims) > 1 and math.prod(shape[1 : len(dims)]) >= 16 else 1
    sizes = images, math.prod(shape) // channels // images, channels
    (sums,) = _ChannelSums(sizes, len(arrays), dtype)(*(x.reshape(sizes) for x in arrays))
    return [total.reshape(*[1] * len(dims), *shape[len(dims) :]) for total in sums]


@dataclass(frozen=True)
class _ChannelSums(Kernel):
    """Sums ``count`` arrays in one pass, so the arrays that they are made of are read once."""

    name = "channel_sums"

    shape: tuple[int, int, int]
    count: int
    operand_dtype: np.dtype

    @property
    def results(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct((self.count, self.shape[-1]), self.dtype)]

    def generate(self, program: Program, inputs: Sequence[Input], results: Sequence[View]) -> None:
        (images, pixels, channels), lanes = self.shape, program.lanes
        program.estimate(3 * math.prod(self.shape) / lanes)
        length = max(8, min(_ELEMENTS_PER_RUN // channels, _MAX_RUN))
        runs = (images, ceil_div(pixels, length))
        count = math.prod(runs)
        parts = max(1, min(math.prod(self.shape) // _ELEMENTS_PER_PART, count, MAX_PARTS))
        partial_sums = PartialSums(program, parts, results[0])
        with program.stage(parts) as (part,):
            sums, first = partial_sums.get_part(part), part * count // parts
            for number in loop(first, (part + 1) * count // parts):
                image, run = unravel(number, runs)
                for block in vector_blocks(channels, max(1, 8 // self.count)):
                    totals = {(k, some): Register() for k in range(self.count) for some in block}
                    for pixel in loop(run * length, minimum((run + 1) * length, pixels)):
                        for (k, some), total in totals.items():
                            total.set(total.get() + inputs[k][image, pixel, some])
                    with when(number > first):
                        for position, total in totals.items():
                            total.set(total.get() + sums[position])
                    for position, total in totals.items():
                        sums[position] = total.get()
        partial_sums.add_up()

"""Transposes a stack of matrices in registers, several times faster than XLA's loop."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from flax_xla_ops._core.shapes import ceil_div
from flax_xla_ops._lowering.codegen.control import when
from flax_xla_ops._lowering.codegen.program import Program
from flax_xla_ops._lowering.codegen.view import View
from flax_xla_ops._lowering.kernels.call import Kernel
from flax_xla_ops._lowering.kernels.copy import copy_matrix
from flax_xla_ops._lowering.kernels.expression import Input
from flax_xla_ops._lowering.kernels.fusion import TRANSPOSE_KERNEL

_MIN_ELEMENTS, _MIN_CHANNELS = 1 << 16, 8
_PIXELS_PER_TASK = 128


def move_channels_first(x: jax.Array) -> jax.Array:
    """Maps floats of shape ``[batch, *spatial, channels]`` to ``[batch, channels, *spatial]``."""
    batch, *spatial, channels = x.shape
    if x.size < _MIN_ELEMENTS or min(channels, math.prod(spatial)) < _MIN_CHANNELS:
        return jnp.moveaxis(x, -1, 1)
    x = x.reshape(batch, -1, channels)
    return _Transpose(x.shape, x.dtype)(x)[0].reshape(batch, channels, *spatial)


@dataclass(frozen=True)
class _Transpose(Kernel):
    """Swaps the last two of three dimensions. Other kernels read through it, to its operand."""

    name = TRANSPOSE_KERNEL

    shape: tuple[int, ...]
    operand_dtype: np.dtype

    @property
    def fuses(self) -> bool:
        return False

    @property
    def results(self) -> list[jax.ShapeDtypeStruct]:
        batch, pixels, channels = self.shape
        return [jax.ShapeDtypeStruct((batch, channels, pixels), self.operand_dtype)]

    def generate(self, program: Program, inputs: Sequence[Input], results: Sequence[View]) -> None:
        (x,), (y,), (batch, pixels, channels) = inputs, results, self.shape
        program.estimate(4 * math.prod(self.shape) / program.lanes)
        full, rest = divmod(pixels, _PIXELS_PER_TASK)
        with program.stage(batch, ceil_div(pixels, _PIXELS_PER_TASK)) as (image, block):
            first = block * _PIXELS_PER_TASK
            to, source = y.at(image).shift(0, first), x.at(image).shift(first).transpose()
            with when(block < full):
                copy_matrix(to, source, channels, _PIXELS_PER_TASK)
            with when(block >= full):
                copy_matrix(to, source, channels, rest)

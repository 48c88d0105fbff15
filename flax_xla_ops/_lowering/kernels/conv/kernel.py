"""What every convolution kernel is given, and what it returns."""

import math
from dataclasses import dataclass

import jax
import numpy as np

from flax_xla_ops._lowering.conv.problem import Problem
from flax_xla_ops._lowering.kernels.call import Kernel


@dataclass(frozen=True)
class ConvKernel(Kernel):
    """Solves ``problem``, and rounds the solution to ``result_dtype``.

    A kernel gradient is written as a matrix, ``[taps * inputs, groups * outputs]``.
    """

    problem: Problem
    result_dtype: np.dtype

    @property
    def dtype(self) -> np.dtype:
        return self.problem.dtype

    @property
    def results(self) -> list[jax.ShapeDtypeStruct]:
        problem = self.problem
        pixels = (problem.batch, *(dim.out for dim in problem.window_dims))
        leading = (problem.taps * problem.inputs,) if problem.kernel_gradient else pixels
        return [jax.ShapeDtypeStruct((*leading, self.output_channels), self.result_dtype)]

    @property
    def input_channels(self) -> int:
        return self.problem.groups * self.problem.inputs

    @property
    def output_channels(self) -> int:
        return self.problem.groups * self.problem.outputs

    def estimate_cycles(self, lanes: int) -> float:
        """Estimates the direct method's time: its multiply-adds, and a pass over each array."""
        problem = self.problem
        density = math.prod(dim.input_dilation for dim in problem.window_dims)
        weights = problem.taps * problem.inputs * max(self.output_channels, lanes)
        per_pixel = weights / density / 2 + 4 * (self.input_channels + self.output_channels)
        return (problem.pixels * per_pixel + 4 * weights) / lanes

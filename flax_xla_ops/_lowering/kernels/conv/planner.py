"""Picks a convolution's kernel from its geometry. ``docs/convolution.md`` states the rules."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from flax_xla_ops._core.shapes import ceil_div
from flax_xla_ops._core.windows import WindowDim
from flax_xla_ops._lowering.codegen.target import Target
from flax_xla_ops._lowering.conv.problem import Method, Plan, Problem
from flax_xla_ops._lowering.kernels.conv.direct import DirectConv
from flax_xla_ops._lowering.kernels.conv.gradient import DirectGradient
from flax_xla_ops._lowering.kernels.conv.kernel import ConvKernel
from flax_xla_ops._lowering.kernels.conv.panels import has_narrow_groups
from flax_xla_ops._lowering.kernels.conv.thin import ThinConv, ThinGradient, count_taps_in_run
from flax_xla_ops._lowering.kernels.conv.winograd.kernels import WinogradConv, WinogradGradient
from flax_xla_ops._lowering.kernels.conv.winograd.transforms import SIZES, Transforms

_MakeKernel: TypeAlias = Callable[[Problem, np.dtype], ConvKernel]


def plan_kernel(problem: Problem, target: Target, result_dtype: np.dtype) -> Plan:
    """Returns the plan from the first rule that applies."""
    lanes = target.vector_bytes // problem.dtype.itemsize
    if not problem.window_dims:
        inner = plan_kernel(_add_dimension(problem), target, result_dtype)
        solve = partial(_solve_without_dimensions, inner.method)
        return Plan(Method(inner.method.name, solve, solve), inner.reason)

    def plan(name: str, output: _MakeKernel, gradient: _MakeKernel, reason: str) -> Plan:
        solvers = (partial(_solve, kernel, result_dtype) for kernel in (output, gradient))
        return Plan(Method(name, *solvers), reason)

    if has_narrow_groups(problem, lanes):
        reason = "several groups fit in one vector"
        return plan("shifted products", DirectConv, DirectGradient, reason)
    if _is_thin(problem, lanes):
        reason = "the outputs would leave most of a vector empty"
        return plan("dot products", ThinConv, ThinGradient, reason)
    if transforms := _choose_winograd(problem, lanes):
        name = f"Winograd, {transforms.size}x{transforms.size} patches"
        output, gradient = (
            partial(k, transforms=transforms) for k in (WinogradConv, WinogradGradient)
        )
        return plan(
            name, output, gradient, "it saves more multiplications than its transforms cost"
        )
    return plan("matrix product", DirectConv, DirectGradient, "no other kernel is faster")


def _solve(
    kernel: _MakeKernel, dtype: np.dtype, x: jax.Array, other: jax.Array, problem: Problem
) -> jax.Array:
    (solution,) = kernel(problem, dtype)(x, other)
    if problem.kernel_gradient:
        return solution.reshape(*problem.window, problem.inputs, -1)
    return solution


def _add_dimension(problem: Problem) -> Problem:
    """Makes the examples of a convolution with no spatial dimensions into pixels."""
    return replace(problem, batch=1, window_dims=(WindowDim(problem.batch, 1, problem.batch),))


def _solve_without_dimensions(
    method: Method, x: jax.Array, other: jax.Array, problem: Problem
) -> jax.Array:
    return jnp.squeeze(method(x[None], other[None], _add_dimension(problem)), 0)


def _is_thin(problem: Problem, lanes: int) -> bool:
    """Compares the multiply-adds for one pixel, with lanes along the inputs or the outputs."""
    merged = count_taps_in_run(problem, problem.dtype.itemsize)
    taps = problem.taps / math.prod(dim.input_dilation for dim in problem.window_dims)
    across_outputs = taps * problem.inputs * ceil_div(problem.outputs, lanes)
    across_inputs = taps / merged * ceil_div(merged * problem.inputs, lanes)
    adding_lanes = 0 if problem.kernel_gradient else 6
    return problem.outputs * (1.2 * across_inputs + adding_lanes) < across_outputs


def _choose_winograd(problem: Problem, lanes: int) -> Transforms | None:
    """Returns the transforms with the fewest estimated cycles, if they beat the direct method."""
    dims, inputs, outputs = problem.window_dims, problem.inputs, problem.outputs
    is_plain = all(dim.stride == dim.dilation == dim.input_dilation == 1 for dim in dims)
    if problem.direct_only or problem.dtype != np.float32 or problem.groups > 1 or not is_plain:
        return None
    window = dims[0].window
    if problem.window != (window, window) or window == 1:
        return None
    vectors = ceil_div(outputs, lanes)

    def estimate_cycles(transforms: Transforms) -> float:
        patches = problem.batch * math.prod(ceil_div(dim.out, transforms.block) for dim in dims)
        per_patch = 0.55 * inputs * vectors + 4 * (ceil_div(inputs, lanes) + vectors) + 2
        return transforms.size**2 * (patches * per_patch + 5 * inputs * vectors)

    candidates = [Transforms(size, window) for size in SIZES if window < size <= window + lanes - 1]
    best = min(candidates, key=estimate_cycles, default=None)
    direct = 0.55 * problem.pixels * problem.taps * inputs * vectors
    return best if best and estimate_cycles(best) < 0.85 * direct else None

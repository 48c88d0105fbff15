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
from flax_xla_ops._lowering.kernels.conv.subpixel import solve_as_subpixel, to_subpixel
from flax_xla_ops._lowering.kernels.conv.thin import ThinConv, ThinGradient, count_taps_in_run
from flax_xla_ops._lowering.kernels.conv.winograd.kernels import WinogradConv, WinogradGradient
from flax_xla_ops._lowering.kernels.conv.winograd.transforms import SIZES, Transforms

_MakeKernel: TypeAlias = Callable[[Problem, np.dtype], ConvKernel]

_MARGIN = 0.85
"""Winograd is less accurate and slower to compile, so it must be clearly faster."""
_MAX_COPY_BYTES = 16 << 20
"""Rearranging an activation into subpixels for Winograd takes a copy of it."""
_WINOGRAD_REASON = "it saves more multiplications than its transforms cost"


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
    if (subpixel := to_subpixel(problem)) and (why := _prefer_subpixel(problem, subpixel, lanes)):
        inner = plan_kernel(subpixel, target, result_dtype)
        solve = partial(solve_as_subpixel, inner.method)
        return Plan(Method(f"{inner.method.name}, on subpixels", solve, solve), why)
    if _is_thin(problem, lanes):
        reason = "the outputs would leave most of a vector empty"
        return plan("dot products", ThinConv, ThinGradient, reason)
    transforms, cycles = _choose_winograd(problem, lanes)
    if transforms and cycles < _MARGIN * _estimate_direct_cycles(problem, lanes):
        name = f"Winograd, {transforms.size}x{transforms.size} patches"
        kernels = (partial(k, transforms=transforms) for k in (WinogradConv, WinogradGradient))
        return plan(name, next(kernels), next(kernels), _WINOGRAD_REASON)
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


def _prefer_subpixel(problem: Problem, subpixel: Problem, lanes: int) -> str | None:
    """Returns why ``subpixel`` is faster, if it is."""
    direct = _estimate_direct_cycles(problem, lanes)
    if _estimate_direct_cycles(subpixel, lanes) < 0.6 * direct:
        return "neighbouring outputs fill a vector, or most of each window is padding"
    channels = max(subpixel.inputs, subpixel.outputs)
    if subpixel.pixels * channels * problem.dtype.itemsize >= _MAX_COPY_BYTES:
        return None
    copies = 6 * (subpixel.pixels * channels + subpixel.taps * subpixel.inputs * subpixel.outputs)
    cycles = _choose_winograd(subpixel, lanes)[1] + copies / lanes
    return _WINOGRAD_REASON if cycles < _MARGIN * direct else None


def _estimate_direct_cycles(problem: Problem, lanes: int) -> float:
    taps = problem.taps / math.prod(dim.input_dilation for dim in problem.window_dims)
    return 0.55 * problem.pixels * taps * problem.inputs * ceil_div(problem.outputs, lanes)


def _choose_winograd(problem: Problem, lanes: int) -> tuple[Transforms | None, float]:
    """Returns the transforms with the fewest estimated cycles, and that estimate."""
    dims, inputs, window = problem.window_dims, problem.inputs, problem.window[0]
    is_plain = all(dim.stride == dim.dilation == dim.input_dilation == 1 for dim in dims)
    is_square = window > 1 and problem.window == (window, window)
    is_allowed = problem.dtype == np.float32 and not problem.direct_only
    if not (is_plain and is_square and is_allowed and problem.groups == 1):
        return None, math.inf
    vectors = ceil_div(problem.outputs, lanes)

    def estimate_cycles(transforms: Transforms) -> float:
        patches = problem.batch * math.prod(ceil_div(dim.out, transforms.block) for dim in dims)
        per_patch = 0.55 * inputs * vectors + 4 * (ceil_div(inputs, lanes) + vectors) + 2
        return transforms.size**2 * (patches * per_patch + 5 * inputs * vectors)

    candidates = [Transforms(size, window) for size in SIZES if window < size <= window + lanes - 1]
    best = min(candidates, key=estimate_cycles, default=None)
    return best, estimate_cycles(best) if best else math.inf

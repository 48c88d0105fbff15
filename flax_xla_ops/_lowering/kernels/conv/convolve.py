"""Computes a convolution with the kernel that the planner picks."""

from dataclasses import replace
from typing import Any

import jax
from jax import lax

from flax_xla_ops._core.windows import WindowDim
from flax_xla_ops._lowering.codegen.target import Target
from flax_xla_ops._lowering.conv.canonical import LaxConv
from flax_xla_ops._lowering.conv.problem import Problem
from flax_xla_ops._lowering.conv.simplify import simplify_before
from flax_xla_ops._lowering.decisions import get_decision
from flax_xla_ops._lowering.kernels.call import find_compute_dtype
from flax_xla_ops._lowering.kernels.conv.planner import plan_kernel
from flax_xla_ops._lowering.kernels.transpose import move_channels_first
from flax_xla_ops._lowering.partitioning import UNPARTITIONED


def convolve_with_kernel(
    lhs: jax.Array, rhs: jax.Array, *, target: Target, mapped: bool = False, **params: Any
) -> jax.Array | None:
    """Computes ``lax.conv_general_dilated_p``, or returns ``None`` if no kernel takes it."""
    conv = LaxConv(**params)
    result_dtype = conv.result_dtype(lhs.dtype)
    if find_compute_dtype(lhs.dtype, result_dtype) is None:
        dtypes = dict.fromkeys(map(str, (lhs.dtype, result_dtype)))
        get_decision().obstacle = f"no kernel takes {' to '.join(dtypes)}"
        return None
    problem = conv.as_problem(lhs, rhs, UNPARTITIONED, mapped)
    if problem is None:
        return None

    def solve(x: jax.Array, other: jax.Array, problem: Problem) -> jax.Array:
        x, problem = _drop_skipped_inputs(x, problem)
        return plan_kernel(problem, target, result_dtype).run(x, other, problem)

    solution = simplify_before(solve)(*conv.convert_operands(lhs, rhs, problem), problem)
    if not problem.kernel_gradient and conv.dimension_numbers.out_spec == tuple(range(lhs.ndim)):
        return move_channels_first(solution)
    return conv.convert_result(solution, problem, lhs.dtype)


def _drop_skipped_inputs(x: jax.Array, problem: Problem) -> tuple[jax.Array, Problem]:
    """Slices out what a strided window of one position reads. The kernel fuses that slice."""
    dims = list(problem.window_dims)
    for i, dim in enumerate(dims):
        if dim.window == dim.input_dilation == 1 and dim.low <= 0 and dim.high <= 0:
            x = lax.slice_in_dim(x, -dim.low, dim.size + dim.high, dim.stride, axis=1 + i)
            dims[i] = WindowDim(dim.out, 1, dim.out)
    return x, replace(problem, window_dims=tuple(dims))

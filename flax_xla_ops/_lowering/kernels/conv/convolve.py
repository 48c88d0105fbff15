"""Computes a convolution with the kernel that the planner picks."""

from typing import Any

import jax

from flax_xla_ops._lowering.codegen.target import Target
from flax_xla_ops._lowering.conv.canonical import LaxConv
from flax_xla_ops._lowering.conv.problem import Problem
from flax_xla_ops._lowering.conv.simplify import simplify_before
from flax_xla_ops._lowering.decisions import get_decision
from flax_xla_ops._lowering.kernels.call import find_compute_dtype
from flax_xla_ops._lowering.kernels.conv.planner import plan_kernel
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
        return plan_kernel(problem, target, result_dtype).run(x, other, problem)

    solution = simplify_before(solve)(*conv.convert_operands(lhs, rhs, problem), problem)
    return conv.convert_result(solution, problem, lhs.dtype)

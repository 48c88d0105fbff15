"""Computes a convolution with the algorithm that the planner picks."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from flax_xla_ops._lowering.conv.canonical import LaxConv
from flax_xla_ops._lowering.conv.problem import Problem
from flax_xla_ops._lowering.conv.simplify import simplify_before
from flax_xla_ops._lowering.partitioning import AutoPartitioning
from flax_xla_ops._lowering.portable.conv.planner import Plan, plan_conv


def convolve(
    lhs: jax.Array,
    rhs: jax.Array,
    *,
    partitioning: AutoPartitioning,
    mapped: bool = False,
    planner: Callable[[Problem], Plan] = plan_conv,
    **params: Any,
) -> jax.Array:
    """Computes ``lax.conv_general_dilated_p`` by the method that ``planner`` picks."""
    conv = LaxConv(**params)
    problem = conv.as_problem(lhs, rhs, partitioning, mapped)
    if problem is None:
        return lax.conv_general_dilated_p.bind(lhs, rhs, **params | {"out_sharding": None})
    solve = simplify_before(lambda x, other, final: planner(final).method(x, other, final))
    solution = solve(*conv.convert_operands(lhs, rhs, problem), problem)
    return conv.convert_result(solution, problem, lhs.dtype)

"""Computes a convolution with the algorithm that the planner picks."""

from typing import Any

import jax
from jax import lax

from flax_xla_ops._lowering.conv.canonical import LaxConv
from flax_xla_ops._lowering.conv.simplify import simplify_before
from flax_xla_ops._lowering.decisions import get_decision
from flax_xla_ops._lowering.partitioning import AutoPartitioning
from flax_xla_ops._lowering.portable.conv.planner import plan_conv


def convolve(
    lhs: jax.Array,
    rhs: jax.Array,
    *,
    partitioning: AutoPartitioning,
    mapped: bool = False,
    **params: Any,
) -> jax.Array:
    """Computes ``lax.conv_general_dilated_p`` by the method that the planner picks."""
    conv = LaxConv(**params)
    problem = conv.as_problem(lhs, rhs, partitioning, mapped)
    if problem is None:
        decision = get_decision()
        decision.path, decision.reason = "stock", "the type or the shape has no tuned algorithm"
        return lax.conv_general_dilated_p.bind(lhs, rhs, **params | {"out_sharding": None})
    solve = simplify_before(lambda x, other, final: plan_conv(final).run(x, other, final))
    solution = solve(*conv.convert_operands(lhs, rhs, problem), problem)
    return conv.convert_result(solution, problem, lhs.dtype)

"""The convolution primitive: lax's, lowered on the CPU through the planner."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax import lax

from flax_xla_ops._core.lowering import Lane
from flax_xla_ops._core.mesh import Split
from flax_xla_ops._core.twin import BilinearTwin
from flax_xla_ops.ops.conv.canonical import LaxConv
from flax_xla_ops.ops.conv.planner import Plan, plan
from flax_xla_ops.ops.conv.problem import Problem
from flax_xla_ops.ops.conv.simplify import simplified


def on_cpu(
    lhs: jax.Array,
    rhs: jax.Array,
    *,
    split: Split,
    mapped: bool = False,
    planner: Callable[[Problem], Plan] = plan,
    **params: Any,
) -> jax.Array:
    """Computes ``lax.conv_general_dilated_p`` by the method that ``planner`` picks."""
    conv = LaxConv(**params)
    problem = conv.as_problem(lhs, rhs, split, mapped)
    if problem is None:
        return lax.conv_general_dilated_p.bind(lhs, rhs, **params | {"out_sharding": None})
    solve = simplified(lambda x, other, final: planner(final).method(x, other, final))
    return conv.result(solve(*conv.operands(lhs, rhs, problem), problem), problem, lhs.dtype)


def lanes(*_: Any, mapped: bool, **params: Any) -> Iterator[Lane]:
    conv = LaxConv(**params)
    lhs, rhs, out = conv.dimension_numbers
    if conv.batch_group_count == 1:
        yield lhs[0], None, out[0]
    if conv.feature_group_count == 1:
        yield lhs[1], rhs[1], None
    if conv.feature_group_count == conv.batch_group_count == 1:
        yield None, rhs[0], out[1]


CONV = BilinearTwin(lax.conv_general_dilated_p, on_cpu, lanes)

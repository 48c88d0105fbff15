"""Picks a convolution's portable method from its geometry and its number of devices.

XLA partitions every method well by batch, rows and channels alike. The thresholds are where their
measured times cross; ``docs/convolution.md`` states the rules in words.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from flax_xla_ops._core import compat
from flax_xla_ops._core.shapes import largest_divisor
from flax_xla_ops._lowering.conv.problem import Plan, Problem
from flax_xla_ops._lowering.portable.conv import decompose
from flax_xla_ops._lowering.portable.conv.im2col import MATRIX_PRODUCT
from flax_xla_ops._lowering.portable.conv.native import NATIVE
from flax_xla_ops._lowering.portable.conv.shifted import SHIFTED_PRODUCTS

_VECTOR_WIDTH = 16
_MAX_COPIES = 64


def plan_conv(problem: Problem) -> Plan:
    """Returns the plan from the first rule that applies."""
    return _plan_grouped(problem) if problem.groups > 1 else _plan_dense(problem)


def _plan_dense(problem: Problem) -> Plan:
    if problem.taps == 1:
        return Plan(MATRIX_PRODUCT, "the window is one position")
    may_overcount = compat.XLA_OVERCOUNTS_KERNEL_GRADIENT and problem.partitioning.has_several_axes
    if problem.kernel_gradient and may_overcount:
        method = MATRIX_PRODUCT if _count_copies(problem) <= _MAX_COPIES else SHIFTED_PRODUCTS
        return Plan(method, "this JAX's own convolution can be wrong on such a mesh")
    if len(problem.window_dims) > 2 and problem.input_is_dilated:
        return Plan(MATRIX_PRODUCT, "XLA would multiply by the zeros that lhs_dilation inserts")
    return Plan(NATIVE, "XLA runs dense convolutions well")


def _plan_grouped(problem: Problem) -> Plan:
    if problem.window_dims and (
        min(problem.inputs, problem.outputs) == 1 or problem.inputs * problem.outputs <= 4
    ):
        return Plan(SHIFTED_PRODUCTS, "the groups are too narrow for matrix products")
    on_each_device, uneven = divmod(problem.groups, problem.partitioning.devices)
    if not uneven and _count_copies(problem) <= _MAX_COPIES:
        batched = Plan(MATRIX_PRODUCT, "a batched product follows any split of the arrays")
        return _plan_merged_groups(lambda _: batched, problem, on_each_device)
    looped = _plan_merged_groups(_plan_group_loop, problem, problem.groups)
    return Plan(decompose.unshard_channels(looped.method), looped.reason)


def _plan_merged_groups(
    plan_rest: Callable[[Problem], Plan], problem: Problem, neighbours: int
) -> Plan:
    """Widens narrow groups towards a vector, merging only within runs of ``neighbours``."""
    apart = plan_rest(problem)
    count = largest_divisor(neighbours, _VECTOR_WIDTH // max(problem.inputs, problem.outputs))
    could_leak = not problem.kernel_gradient and jnp.issubdtype(problem.dtype, jnp.inexact)
    if count == 1 or (could_leak and not _can_check_input(problem)):
        return apart
    wider = decompose.merged_groups_problem(problem, count)
    inner = plan_rest(wider) if wider.groups > 1 else plan_conv(wider)
    merged = decompose.merge_groups(inner.method, count)
    method = decompose.check_finite(merged, apart.method) if could_leak else merged
    return Plan(method, inner.reason)


def _can_check_input(problem: Problem) -> bool:
    """Returns whether all devices may branch together, on a flag that they reduce."""
    if problem.groups_are_examples:  # the members of an ensemble should exchange nothing
        return False
    # Manual shards that took different branches would wait for each other's collectives.
    return not (problem.on_a_mesh and jax.sharding.get_abstract_mesh().manual_axes)


def _plan_group_loop(problem: Problem) -> Plan:
    inner = plan_conv(decompose.single_group_problem(problem))
    return Plan(decompose.loop_over_groups(inner.method), inner.reason)


def _count_copies(problem: Problem) -> float:
    """Returns how many times over the windows cover the input."""
    return problem.taps / math.prod(window_dim.stride for window_dim in problem.window_dims)

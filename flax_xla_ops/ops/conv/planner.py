"""Picks a method for a convolution from its geometry, type and number of devices."""

import math
from typing import NamedTuple

import jax.numpy as jnp

from flax_xla_ops.ops.conv import reductions, winograd
from flax_xla_ops.ops.conv.matmul import MATRIX_PRODUCT
from flax_xla_ops.ops.conv.native import NATIVE
from flax_xla_ops.ops.conv.problem import Method, Problem
from flax_xla_ops.ops.conv.shifted import SHIFTED_PRODUCTS
from flax_xla_ops.ops.conv.winograd import WINOGRAD


class Plan(NamedTuple):
    method: Method
    reason: str


def plan(problem: Problem) -> Plan:
    """The first rule that applies."""
    return _plan_grouped(problem) if problem.groups > 1 else _plan_dense(problem)


def _plan_grouped(problem: Problem) -> Plan:
    inputs, outputs = problem.inputs, problem.outputs
    if problem.axes and (min(inputs, outputs) == 1 or inputs * outputs <= 64):
        return Plan(SHIFTED_PRODUCTS, "the groups are too narrow for matrix products")
    if problem.taps == 1:
        return Plan(MATRIX_PRODUCT, "the window is one position")
    if problem.devices > 1:
        return Plan(MATRIX_PRODUCT, "a batched product follows any split of the arrays")
    if _winograd_pays(problem):
        return Plan(WINOGRAD, "its transforms cost less than the products it saves")
    inner = _plan_dense(reductions.one_group(problem))
    return Plan(reductions.group_by_group(inner.method), inner.reason)


def _plan_dense(problem: Problem) -> Plan:
    if problem.taps == 1:
        return Plan(MATRIX_PRODUCT, "the window is one position")
    if problem.devices > 1:
        if problem.input_is_dilated:
            return Plan(MATRIX_PRODUCT, "its phases share one exchange of halos")
        return Plan(NATIVE, "XLA partitions it best")
    if len(problem.axes) > 2 and problem.axes[0].input_dilation == 1:
        inner = _plan_dense(reductions.one_plane(problem))
        return Plan(reductions.plane_by_plane(inner.method), inner.reason)
    if _winograd_pays(problem):
        return Plan(WINOGRAD, "its transforms cost less than the products it saves")
    return Plan(NATIVE, "nothing is measured faster")


def _winograd_pays(problem: Problem) -> bool:
    if problem.direct_only or not jnp.issubdtype(problem.dtype, jnp.floating):
        return False
    if len(problem.axes) > 2 or any(
        axis.window > winograd.LARGEST_WINDOW
        or not axis.stride == axis.dilation == axis.input_dilation == 1
        for axis in problem.axes
    ):
        return False
    return min(problem.inputs, problem.outputs) >= 64

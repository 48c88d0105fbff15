"""``explain_conv``."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, subjaxprs

from flax_xla_ops._core.meshes import resolve_mesh
from flax_xla_ops._core.specs import count_shards
from flax_xla_ops._lowering.partitioning import adapt_to_mesh, strip_vma
from flax_xla_ops._lowering.portable.conv.convolve import convolve
from flax_xla_ops._lowering.portable.conv.planner import Plan, plan
from flax_xla_ops._lowering.portable.conv.problem import Problem
from flax_xla_ops.ops._conv.conv_general_dilated import conv_general_dilated
from flax_xla_ops.ops._conv.primitive import CONV, conv_parallel_dims

UNCHANGED = "lax, unchanged"


@dataclass(frozen=True)
class Choice:
    """The algorithm for one of a convolution's three computations."""

    algorithm: str
    reason: str

    def __str__(self) -> str:
        return f"{self.algorithm} ({self.reason})"


@dataclass(frozen=True)
class ConvExplanation:
    """The planner's choices. Integers have no gradients, so theirs are ``None``."""

    output: Choice
    input_gradient: Choice | None
    kernel_gradient: Choice | None

    def __str__(self) -> str:
        parts = vars(self).items()
        return "\n".join(f"{name.replace('_', ' ')}: {choice}" for name, choice in parts if choice)


def explain_conv(lhs: Any, rhs: Any, *args: Any, **kwargs: Any) -> ConvExplanation:
    """Names the algorithms that ``conv_general_dilated`` would use, and why.

    It takes the same arguments and computes nothing, so ``lhs`` and ``rhs`` may be
    ``jax.ShapeDtypeStruct``. The answer is for the default platform and the mesh in force.

    Examples:
        >>> x, w = jnp.ones((8, 32, 16, 16)), jnp.ones((32, 1, 3, 3))
        >>> choices = ops.explain_conv(x, w, (1, 1), "SAME", feature_group_count=32)
        >>> choices.kernel_gradient.algorithm
        'shifted products'
    """

    def conv(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        return conv_general_dilated(lhs, rhs, *args, **kwargs)

    def gradient(operand: int, lhs: jax.Array, rhs: jax.Array) -> Any:
        y = jnp.zeros_like(conv(lhs, rhs))
        linear = (lambda x: conv(x, rhs), lambda w: conv(lhs, w))[operand]
        return jax.linear_transpose(linear, (lhs, rhs)[operand])(y)

    mesh = resolve_mesh(lhs, rhs)

    def choice(function: Any) -> Choice:
        return explain_eqn(_convolutions(jax.make_jaxpr(function)(lhs, rhs).jaxpr)[-1], mesh)

    output = choice(conv)
    if not jnp.issubdtype(lhs.dtype, jnp.inexact):
        return ConvExplanation(output, None, None)
    return ConvExplanation(output, choice(partial(gradient, 0)), choice(partial(gradient, 1)))


def _convolutions(jaxpr: Jaxpr) -> list[Any]:
    nested = [eqn for inner in subjaxprs(jaxpr) for eqn in _convolutions(inner)]
    return nested + [eqn for eqn in jaxpr.eqns if eqn.primitive is CONV.primitive]


def explain_eqn(eqn: Any, mesh: Any) -> Choice:
    """What one equation of the convolution primitive is lowered to."""
    if jax.default_backend() != "cpu":
        return Choice(UNCHANGED, "only the CPU is tuned")
    choices = [Choice(UNCHANGED, "the type or the shape has no tuned algorithm")]

    def recording(problem: Problem) -> Plan:
        chosen = plan(problem)
        choices.append(Choice(chosen.method.name, chosen.reason))
        return chosen

    types = [var.aval for var in (*eqn.invars, *eqn.outvars)]
    devices = max(mesh.size, 1) // count_shards(mesh, mesh.manual_axes)
    run = adapt_to_mesh(
        partial(convolve, planner=recording, **eqn.params),
        types,
        conv_parallel_dims(**eqn.params),
        devices,
    )
    jax.make_jaxpr(run)(*map(strip_vma, types[:-1]))
    return choices[-1]

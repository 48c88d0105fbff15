"""``explain_conv``, which reports the planners' choices without running a convolution."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, subjaxprs

from flax_xla_ops._core.jaxprs import get_avals
from flax_xla_ops._core.meshes import resolve_mesh
from flax_xla_ops._core.specs import count_shards
from flax_xla_ops._core.types import AnyMesh
from flax_xla_ops._lowering.decisions import STOCK_ALGORITHM, decide
from flax_xla_ops._lowering.dispatch import NOT_THE_CPU, run_on_cpu
from flax_xla_ops._lowering.kernels.conv.convolve import convolve_with_kernel
from flax_xla_ops._lowering.partitioning import adapt_to_mesh, strip_vma
from flax_xla_ops._lowering.portable.conv.convolve import convolve
from flax_xla_ops.ops._conv.conv_general_dilated import conv_general_dilated
from flax_xla_ops.ops._conv.primitive import CONV, conv_parallel_dims

ArrayOrShape: TypeAlias = jax.Array | np.ndarray | jax.ShapeDtypeStruct


@dataclass(frozen=True)
class Choice:
    """The algorithm for one of a convolution's three computations, and the reason for it."""

    algorithm: str
    reason: str

    def __str__(self) -> str:
        return f"{self.algorithm} ({self.reason})"


@dataclass(frozen=True)
class ConvExplanation:
    """The algorithms that the planner chooses for a convolution and its two gradients.

    ``explain_conv`` returns it. Each choice has an ``algorithm`` and a ``reason``, which are
    both strings. ``str()`` gives one line for each choice.

    Attributes:
        output: The choice for the convolution itself.
        input_gradient: The choice for the gradient with respect to ``lhs``. It is ``None`` for
            integers, which have no gradients.
        kernel_gradient: The same, with respect to ``rhs``.

    Examples:
        >>> x, w = jnp.ones((2, 8, 5, 5), jnp.int32), jnp.ones((8, 1, 3, 3), jnp.int32)
        >>> explanation = ops.explain_conv(x, w, (1, 1), "SAME", feature_group_count=8)
        >>> explanation.output.algorithm, explanation.kernel_gradient
        ('shifted products', None)
    """

    output: Choice
    input_gradient: Choice | None
    kernel_gradient: Choice | None

    def __str__(self) -> str:
        parts = vars(self).items()
        return "\n".join(f"{name.replace('_', ' ')}: {choice}" for name, choice in parts if choice)


def explain_conv(
    lhs: ArrayOrShape, rhs: ArrayOrShape, *args: Any, **kwargs: Any
) -> ConvExplanation:
    """Names the algorithms that ``conv_general_dilated`` would use, and why.

    It computes nothing. The answer holds for the default platform and the current mesh.

    Args:
        lhs: The input, or a ``jax.ShapeDtypeStruct`` for it.
        rhs: The kernel, or a ``jax.ShapeDtypeStruct`` for it.
        *args: As in ``conv_general_dilated``.
        **kwargs: As in ``conv_general_dilated``.

    Returns:
        The choices for the output and for both gradients.

    Examples:
        >>> x, w = jnp.ones((8, 32, 16, 16)), jnp.ones((32, 1, 3, 3))
        >>> choices = ops.explain_conv(x, w, (1, 1), "SAME", feature_group_count=32)
        >>> choices.kernel_gradient.algorithm
        'shifted products'
    """

    def conv(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        return conv_general_dilated(lhs, rhs, *args, **kwargs)

    def gradient(argnum: int, lhs: jax.Array, rhs: jax.Array) -> tuple[jax.Array]:
        cotangent = jnp.zeros_like(conv(lhs, rhs))
        linear = (lambda x: conv(x, rhs), lambda w: conv(lhs, w))[argnum]
        return jax.linear_transpose(linear, (lhs, rhs)[argnum])(cotangent)

    mesh = resolve_mesh(lhs, rhs)

    def explain(function: Callable[..., object]) -> Choice:
        jaxpr = jax.make_jaxpr(function)(lhs, rhs).jaxpr
        return explain_eqn(_find_conv_eqns(jaxpr)[-1], mesh)

    output = explain(conv)
    if not jnp.issubdtype(lhs.dtype, jnp.inexact):
        return ConvExplanation(output, None, None)
    return ConvExplanation(output, explain(partial(gradient, 0)), explain(partial(gradient, 1)))


def explain_eqn(eqn: JaxprEqn, mesh: AnyMesh) -> Choice:
    """Returns the algorithm that one equation of the convolution primitive is lowered to.

    An equation from inside ``shard_map`` cannot be lowered alone, so this only traces what its
    lowering would, which is where every choice is made.
    """
    if jax.default_backend() != "cpu":
        return Choice(STOCK_ALGORITHM, NOT_THE_CPU)
    avals = get_avals([*eqn.invars, *eqn.outvars])
    devices = max(mesh.size, 1) // count_shards(mesh, mesh.manual_axes)
    run = adapt_to_mesh(
        partial(run_on_cpu, convolve, convolve_with_kernel, **eqn.params),
        avals,
        conv_parallel_dims(**eqn.params),
        devices,
    )
    with decide(eqn.primitive.name, avals[:-1], avals[-1:]) as decision:
        jax.make_jaxpr(run)(*map(strip_vma, avals[:-1]))
    return Choice(decision.describe_algorithm(), decision.describe_reason())


def _find_conv_eqns(jaxpr: Jaxpr) -> list[JaxprEqn]:
    nested = [eqn for inner in subjaxprs(jaxpr) for eqn in _find_conv_eqns(inner)]
    return nested + [eqn for eqn in jaxpr.eqns if eqn.primitive is CONV.primitive]

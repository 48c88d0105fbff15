"""A call that JAX never splits in two.

Differentiation and ``scan`` split a call into the part that can run early and the rest. Between
the two halves of a nested ``shard_map``, JAX then passes values under specs that do not compile.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Jaxpr

from flax_xla_ops._core.primitives.linear_map import linear_map
from flax_xla_ops._core.primitives.rules import jvp_wrt
from flax_xla_ops._core.pytrees import replace_where


def opaque_call(f: Callable[..., Any], *args: jax.Array) -> Any:
    """``f(*args)``. Its backward pass keeps only the inputs, and recomputes what it needs."""
    traced, shapes = jax.make_jaxpr(f, return_shape=True)(*args)
    results = _call(traced.jaxpr, *traced.consts, *args)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _run(jaxpr: Jaxpr, *operands: Any) -> list[jax.Array]:
    count = len(operands) - len(jaxpr.invars)
    return jax.core.eval_jaxpr(jaxpr, operands[:count], *operands[count:])


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _call(jaxpr: Jaxpr, *operands: Any) -> list[jax.Array]:
    def run(known: Sequence[Any], _: Sequence[Any]) -> list[jax.Array]:
        return _run(jaxpr, *known)

    return linear_map(run, run, operands, [])  # linear in nothing, so never transposed


@partial(_call.defjvp, symbolic_zeros=True)
def _call_jvp(jaxpr: Jaxpr, primals: Any, tangents: Any) -> tuple[list[jax.Array], list[Any]]:
    results = _call(jaxpr, *primals)
    moving = [not isinstance(t, SymbolicZero) and t.dtype != jax.dtypes.float0 for t in tangents]
    inexact = [jnp.issubdtype(y.dtype, jnp.inexact) for y in results]

    def floats(*operands: Any) -> list[jax.Array]:
        return list(compress(_run(jaxpr, *operands), inexact))

    def forward(known: Sequence[Any], given: Sequence[Any]) -> list[jax.Array]:
        return jvp_wrt(floats, known, moving, given)[1]

    def backward(known: Sequence[Any], cotangents: Sequence[Any]) -> Sequence[jax.Array]:
        used = [cotangent is not None for cotangent in cotangents]
        _, pull_back = jax.vjp(
            lambda *some: list(compress(floats(*replace_where(known, moving, some)), used)),
            *compress(known, moving),
        )
        return pull_back(list(compress(cotangents, used)))

    zeros = [SymbolicZero(jax.typeof(y).to_tangent_aval()) for y in results]
    pushed = linear_map(forward, backward, primals, list(compress(tangents, moving)))
    return results, replace_where(zeros, inexact, pushed)

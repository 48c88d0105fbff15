"""A call that JAX's partial evaluation never splits in two.

Differentiation and ``scan`` split a call into the part that can run early and the rest. Between
the two halves of a nested ``shard_map``, JAX then passes values under specs that do not compile.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Jaxpr

from flax_xla_ops._core import compat
from flax_xla_ops._core.primitives.linear_map import linear_map
from flax_xla_ops._core.primitives.rules import is_nonzero_tangent, jvp_wrt
from flax_xla_ops._core.pytrees import replace_where
from flax_xla_ops._core.types import PyTree


def opaque_call(f: Callable[..., PyTree], *args: jax.Array) -> PyTree:
    """Returns ``f(*args)``, computed by a single primitive.

    Its backward pass saves only the inputs, and recomputes what it needs.
    """
    traced, shapes = jax.make_jaxpr(f, return_shape=True)(*args)
    results = _call(traced.jaxpr, *traced.consts, *args)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _call(jaxpr: Jaxpr, *operands: jax.Array) -> list[jax.Array]:
    def run(residuals: Sequence[jax.Array], _: Sequence[jax.Array]) -> list[jax.Array]:
        return _eval_jaxpr(jaxpr, *residuals)

    # linear_map is the primitive that hides the call. With no tangents, it is never transposed.
    return linear_map(run, run, operands, [])


@partial(_call.defjvp, symbolic_zeros=True)
def _call_jvp(
    jaxpr: Jaxpr, primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[list[jax.Array], list[jax.Array]]:
    results = _call(jaxpr, *primals)
    nonzero = list(map(is_nonzero_tangent, tangents))
    inexact = [jnp.issubdtype(y.dtype, jnp.inexact) for y in results]

    def compute_inexact(*operands: jax.Array) -> list[jax.Array]:
        return list(compress(_eval_jaxpr(jaxpr, *operands), inexact))

    def forward(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> list[jax.Array]:
        return jvp_wrt(compute_inexact, primals, nonzero, tangents)[1]

    def backward(
        primals: Sequence[jax.Array], cotangents: Sequence[jax.Array | None]
    ) -> Sequence[jax.Array]:
        used = [cotangent is not None for cotangent in cotangents]

        def compute_used(*perturbed: jax.Array) -> list[jax.Array]:
            operands = replace_where(primals, nonzero, perturbed)
            return list(compress(compute_inexact(*operands), used))

        _, pull_back = jax.vjp(compute_used, *compress(primals, nonzero))
        return pull_back(list(compress(cotangents, used)))

    zeros = [SymbolicZero(jax.typeof(y).to_tangent_aval()) for y in results]
    out_tangents = linear_map(forward, backward, primals, list(compress(tangents, nonzero)))
    return results, replace_where(zeros, inexact, out_tangents)


def _eval_jaxpr(jaxpr: Jaxpr, *operands: jax.Array) -> list[jax.Array]:
    """Evaluates ``jaxpr`` on its constants followed by its arguments."""
    num_consts = len(operands) - len(jaxpr.invars)
    return compat.eval_jaxpr(jaxpr, operands[:num_consts], *operands[num_consts:])

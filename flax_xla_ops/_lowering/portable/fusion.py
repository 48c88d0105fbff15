"""Controls which intermediate arrays XLA's CPU backend stores, and when it computes them.

Every function here leaves values unchanged. Several make one array wait for another by selecting
on ``never``: a flag that is always false, but which XLA cannot know until the other is stored.
"""

from collections.abc import Sequence
from typing import Any, cast

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive

from flax_xla_ops._core import compat
from flax_xla_ops._core.primitives.rules import Tangent
from flax_xla_ops._core.types import Function


def materialize(x: jax.Array) -> jax.Array:
    """Makes XLA store ``x`` on the CPU, instead of fusing it into the ops that read it.

    It also keeps an enclosing loop multi-threaded.
    """
    return _store_p.bind(x, threaded=True)[1]


def fusion_barrier(x: jax.Array) -> jax.Array:
    """Makes XLA store ``x`` on the CPU, without affecting how an enclosing loop is compiled."""
    return fusion_barrier_with_token(x)[1]


def fusion_barrier_with_token(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns a false flag that is not available until ``x`` is stored, and ``fusion_barrier(x)``.

    Whatever depends on the flag runs after the inputs of ``x`` have been read.
    """
    never, x = _store_p.bind(x, threaded=False)
    return never, x


def recompute_after(x: jax.Array, cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns both arguments, but makes ``x`` wait until ``cotangent`` is stored.

    XLA runs whatever is ready, so it would make the copies of an activation that only the
    backward pass reads during the forward pass, and keep them. This delays them until they are
    needed. An activation that is an elementwise function of a saved array is then not saved.
    """
    never, cotangent = _store_p.bind(cotangent, threaded=True)
    return lax.select(never, lax.full_like(x, 0), x), cotangent


def prevent_cse(x: jax.Array, reader: int) -> jax.Array:
    """Returns ``x``, but blocks common-subexpression elimination between different ``reader``s.

    XLA merges equal computations, and stores any that has a reduction among several readers.
    Computations on these copies stay apart, and each fuses into its one reader.
    """
    return lax.select(lax.ne(x, x), x + (reader + 1), x)  # the sum is used only where x is NaN


def remat_jvp(jvp: Function) -> Function:
    """Makes the backward pass save the arguments of a JVP rule, and recompute everything else."""
    if jax.sharding.get_abstract_mesh().manual_axes:  # here, vmap can fail on a checkpoint
        return jvp
    return cast(Function, jax.checkpoint(jvp, prevent_cse=False))


def _store_on_cpu(x: jax.Array, *, threaded: bool) -> tuple[jax.Array, jax.Array]:
    """Passes ``x`` through a loop that never runs, which stores it without copying it.

    A plain optimisation barrier would not do, because XLA removes barriers before it fuses. By
    then, though, it is too late to remove the loop whose condition they hid.

    JAX 0.12 compiles a loop around this one into a single kernel, on one thread, unless it holds
    something like the sort that ``threaded`` adds.
    """
    flags, x = lax.while_loop(
        lambda state: state[0][0],
        lambda state: (
            lax.sort(state[0]) if threaded else ~state[0],
            lax.optimization_barrier(state[1]),
        ),
        (lax.optimization_barrier(np.zeros(2, bool)), x),
    )
    return flags[0], x


def _store_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array], **params: Any
) -> tuple[list[jax.Array], list[Tangent]]:
    zero = compat.Zero(jax.typeof(np.False_).to_tangent_aval())
    return _store_p.bind(*primals, **params), [zero, _store_p.bind(*tangents, **params)[1]]


def _store_batch(
    _: compat.BatchAxis, operands: Sequence[jax.Array], dims: Sequence[int | None], **params: Any
) -> tuple[list[jax.Array], list[int | None]]:
    return _store_p.bind(*operands, **params), [None, *dims]


# Maps x to (never, x). Off the CPU, it does nothing.
_store_p = Primitive("store")
_store_p.multiple_results = True
_store_p.def_impl(lambda x, threaded: (np.False_, x))
_store_p.def_abstract_eval(lambda x, threaded: (jax.typeof(np.False_), x))
compat.register_lowering(_store_p, compat.lower_fun(_store_p.impl))
compat.register_lowering(_store_p, compat.lower_fun(_store_on_cpu), platform="cpu")
compat.primitive_jvps[_store_p] = _store_jvp
compat.primitive_transposes[_store_p] = lambda cotangents, x, threaded: cotangents[1:]
compat.fancy_primitive_batchers[_store_p] = _store_batch

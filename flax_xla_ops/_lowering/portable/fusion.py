"""Control over what XLA's CPU back end stores, and when."""

from typing import Any, cast

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from flax_xla_ops._core.types import Function


def materialize(x: jax.Array) -> jax.Array:
    """Makes XLA store ``x`` on the CPU, so that it is fused with nothing that reads it."""
    return _store_p.bind(x, threaded=True)[1]


def fusion_barrier(x: jax.Array) -> jax.Array:
    """``materialize``, with no effect on how a loop around it is compiled."""
    return fusion_barrier_with_token(x)[1]


def fusion_barrier_with_token(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A false flag that is not known until ``x`` is stored, and the ``fusion_barrier``.

    What depends on the flag runs after whatever ``x`` was read from has been read.
    """
    never, x = _store_p.bind(x, threaded=False)
    return never, x


def recompute_after(x: jax.Array, cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns both, with ``x`` made to wait until ``cotangent`` is stored.

    XLA runs whatever is ready, so copies of an activation that only the backward pass
    reads would be made in the forward pass and kept. Now they are made when needed, and
    if the activation is elementwise work on a kept array, it is not itself kept.
    """
    never, cotangent = _store_p.bind(cotangent, threaded=True)
    return lax.select(never, lax.full_like(x, 0), x), cotangent


def schedule_after(x: jax.Array, until: jax.Array) -> jax.Array:
    """``x``, made to wait until ``until`` could be computed. For one device only.

    Otherwise whatever needs no activation, such as a transformed kernel or a loop's first
    value, is made when the step starts, and takes up memory until it is read.
    """
    first = lax.slice(until, [0] * until.ndim, [1] * until.ndim).reshape(())
    never = fusion_barrier(lax.ne(first, first) & lax.eq(first, first))
    return lax.select(never, lax.full_like(x, 1), x)


def prevent_cse(x: jax.Array, reader: int) -> jax.Array:
    """``x``, written differently for each ``reader``.

    XLA merges equal computations, and stores any that has a reduction among several
    readers. Computations on these copies stay apart, and fuse into their one reader.
    """
    return lax.select(lax.ne(x, x), x + (reader + 1), x)


def remat_jvp(push_forward: Function) -> Function:
    """Makes the backward pass keep the arguments of ``push_forward``, and nothing that it makes."""
    if jax.sharding.get_abstract_mesh().manual_axes:  # here, vmap can fail on a checkpoint
        return push_forward
    return cast(Function, jax.checkpoint(push_forward, prevent_cse=False))


def _through_idle_loop(x: jax.Array, *, threaded: bool) -> tuple[jax.Array, jax.Array]:
    """Passes ``x`` through a loop that never runs, and so copies nothing.

    XLA drops barriers before it fuses, but by then it is too late to drop the loop that
    they hid. JAX 0.12 compiles a loop around this one into a single kernel, on one thread,
    unless it holds something like the sort that ``threaded`` adds.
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


def _store_jvp(primals: Any, tangents: Any, **params: Any) -> Any:
    no_tangent = ad.Zero(jax.typeof(np.False_).to_tangent_aval())
    return _store_p.bind(*primals, **params), [no_tangent, _store_p.bind(*tangents, **params)[1]]


def _batch_store(_: Any, operands: Any, dims: Any, **params: Any) -> Any:
    return _store_p.bind(*operands, **params), [None, *dims]


_store_p = Primitive("store")
_store_p.multiple_results = True
_store_p.def_impl(lambda x, threaded: (np.False_, x))
_store_p.def_abstract_eval(lambda x, threaded: (jax.typeof(np.False_), x))
mlir.register_lowering(_store_p, mlir.lower_fun(_store_p.impl))
mlir.register_lowering(_store_p, mlir.lower_fun(_through_idle_loop), platform="cpu")
ad.primitive_jvps[_store_p] = _store_jvp
ad.primitive_transposes[_store_p] = lambda cotangents, x, threaded: cotangents[1:]
batching.fancy_primitive_batchers[_store_p] = _batch_store

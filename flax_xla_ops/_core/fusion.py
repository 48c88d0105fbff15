"""Control over what XLA's CPU back end fuses and unrolls."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from operator import add
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Carry = TypeVar("Carry")
Function = TypeVar("Function", bound=Callable[..., Any])

# Longer fused loops compile slowly, and past about 64 terms LLVM stops vectorising them.
_MOST_FUSED_TERMS = 49
_TERMS_PER_PASS = 8
_CHAINS = 4


def materialize(x: jax.Array) -> jax.Array:
    """Makes XLA store ``x`` on the CPU, so that it is fused with nothing that reads it."""
    return _store_p.bind(x, threaded=True)[1]


def snapshot(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """``materialize``, with no effect on how a loop around it is compiled.

    Also returns a false flag that is not known until ``x`` is stored. What depends on the
    flag runs after whatever ``x`` was read from has been read.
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


def delayed(x: jax.Array, until: jax.Array) -> jax.Array:
    """``x``, made to wait until ``until`` could be computed. For one device only.

    Otherwise whatever needs no activation, such as a transformed kernel or a loop's first
    value, is made when the step starts, and takes up memory until it is read.
    """
    first = lax.slice(until, [0] * until.ndim, [1] * until.ndim).reshape(())
    _, never = snapshot(lax.ne(first, first) & lax.eq(first, first))
    return lax.select(never, lax.full_like(x, 1), x)


def respelled(x: jax.Array, reader: int) -> jax.Array:
    """``x``, written differently for each ``reader``.

    XLA merges equal computations, and stores any that has a reduction among several
    readers. Computations on these copies stay apart, and fuse into their one reader.
    """
    return lax.select(lax.ne(x, x), x + (reader + 1), x)


def recomputing(push_forward: Function) -> Function:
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


def fold(step: Callable[[Any, Carry], Carry], first: Carry, count: int) -> Carry:
    """``fori_loop(1, count, step, first)``, in as few fused passes as compile quickly.

    ``step`` gets a Python integer where the loop is unrolled, else a tracer.
    """
    passes = 0 if count <= _MOST_FUSED_TERMS else (count - 1) // _TERMS_PER_PASS
    looped = count - passes * _TERMS_PER_PASS  # the first index that the loop takes

    def one_pass(number: jax.Array, carry: Carry) -> Carry:
        start = looped + number * _TERMS_PER_PASS
        for offset in range(_TERMS_PER_PASS):
            carry = step(start + offset, carry)
        return jax.tree.map(materialize, carry)

    carry = first
    for index in range(1, looped):
        carry = step(index, carry)
    return lax.fori_loop(0, passes, one_pass, carry) if passes else carry


def fused_sum(term: Callable[[Any], jax.Array], count: int) -> jax.Array:
    """``term(0) + ... + term(count - 1)``, by ``fold``."""
    if not _CHAINS * _CHAINS <= count <= _MOST_FUSED_TERMS:
        return fold(lambda index, total: lax.add(total, term(index)), term(0), count)
    # In one long chain, each addition would wait for the last.
    chains = (reduce(lax.add, map(term, range(i, count, _CHAINS))) for i in range(_CHAINS))
    return reduce(lax.add, chains)


def sum_by_block(
    term: Callable[..., jax.Array], sizes: Sequence[int], block: Sequence[int], reads: jax.Array
) -> jax.Array:
    """Sums ``term(*place)`` over a grid, in one fused pass for each ``block``, which divides it."""
    counts = [size // part for size, part in zip(sizes, block, strict=True)]
    offsets = list(np.ndindex(*block))

    def one_pass(number: Any) -> jax.Array:
        corner = [at * part for at, part in zip(unravel(number, counts), block, strict=True)]
        return fused_sum(lambda index: term(*map(add, corner, offsets[index])), len(offsets))

    if (passes := math.prod(counts)) == 1:
        return materialize(one_pass(0))
    zero = lax.full_like(jax.eval_shape(lambda: term(*offsets[0])), 0)
    zero = delayed(zero, reads)
    return lax.fori_loop(0, np.int32(passes), lambda i, y: materialize(y + one_pass(i)), zero)


def unravel(index: Any, sizes: Sequence[int]) -> list[Any]:
    """The place of ``index``, counted in row-major order. What is known stays a Python integer."""
    place: list[Any] = []
    for size in reversed(sizes):
        if size == 1:
            place.insert(0, 0)
        elif isinstance(index, int):
            index, at = divmod(index, size)
            place.insert(0, at)
        else:
            place.insert(0, lax.rem(index, lax.full_like(index, size)))
            index = lax.div(index, lax.full_like(index, size))
    return place


def stacked(
    compute: Callable[[Any], jax.Array], count: int, reads: jax.Array | None = None
) -> jax.Array:
    """Stacks ``compute(i)`` for each ``i`` below ``count``, compiling it only once.

    The stack is ``delayed`` until ``reads``.
    """
    if count == 1:
        return compute(0)[None]
    if reads is None:
        return lax.map(compute, lax.iota("int32", count))
    one = jax.eval_shape(compute, np.int32(0))

    def put(index: jax.Array, stack: jax.Array) -> jax.Array:
        return lax.dynamic_update_index_in_dim(
            stack, compute(index), index, 0, allow_negative_indices=False
        )

    return lax.fori_loop(
        0, np.int32(count), put, delayed(lax.full((count, *one.shape), 0, one.dtype), reads)
    )

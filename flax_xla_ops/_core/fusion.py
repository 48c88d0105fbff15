"""Control over what XLA's CPU back end fuses and unrolls."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

Carry = TypeVar("Carry")

# Past about this many terms LLVM stops vectorising a fused loop, and compiles slowly.
_MOST_FUSED_TERMS = 56
_TERMS_PER_PASS = 16


def materialize(x: jax.Array) -> jax.Array:
    """Makes XLA store ``x`` on the CPU, so that it is fused with nothing that reads it."""
    return _materialize_p.bind(x)


def _through_idle_loop(x: jax.Array) -> jax.Array:
    """XLA drops ``optimization_barrier`` before it fuses, but keeps a loop whose
    condition the barrier hid until then. A loop that never runs copies nothing.
    """
    never = lax.optimization_barrier(False)
    return lax.while_loop(lambda state: state[0], lax.optimization_barrier, (never, x))[1]


_materialize_p = Primitive("materialize")
_materialize_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(_materialize_p, lambda _, x: [x])
mlir.register_lowering(
    _materialize_p, mlir.lower_fun(_through_idle_loop, multiple_results=False), platform="cpu"
)


def fold(step: Callable[[Any, Carry], Carry], initial: Carry, count: int) -> Carry:
    """``fori_loop`` from 0 to ``count``, as few fused passes as compile quickly.

    ``step`` gets a Python integer if the whole loop is unrolled, else a tracer.
    """
    if count > _MOST_FUSED_TERMS:
        return lax.fori_loop(0, count, step, initial, unroll=_TERMS_PER_PASS)
    for index in range(count):
        initial = step(index, initial)
    return initial


def fused_sum(term: Callable[[Any], jax.Array], count: int) -> jax.Array:
    """``term(0) + ... + term(count - 1)``, by ``fold``."""
    first = term(0)
    if count > _MOST_FUSED_TERMS:
        zero = lax.full_like(first, 0)
        return fold(lambda i, total: lax.add(total, term(i)), zero, count)
    return fold(lambda i, total: lax.add(total, term(i + 1)), first, count - 1)


def stacked(compute: Callable[[Any], jax.Array], count: int) -> jax.Array:
    """Stacks ``compute(i)`` for each ``i`` below ``count``, compiling it only once."""
    if count == 1:
        return compute(0)[None]
    return lax.map(compute, lax.iota("int32", count))

"""Long sums and loops, unrolled as far as XLA's CPU backend compiles them well."""

from collections.abc import Callable
from functools import reduce
from typing import Any, TypeVar

import jax
from jax import lax

from flax_xla_ops._core.shapes import Index
from flax_xla_ops._lowering.portable.fusion import materialize

Carry = TypeVar("Carry")

# Longer fused loops compile slowly, and past about 64 terms LLVM stops vectorising them.
_MAX_FUSED_TERMS = 49
_TERMS_PER_PASS = 8
_CHAINS = 4


def unrolled_fori_loop(step: Callable[[Index, Carry], Carry], first: Carry, count: int) -> Carry:
    """Computes ``fori_loop(1, count, step, first)``, in as few fused passes as compile quickly.

    ``step`` gets a Python integer where the loop is unrolled, else a tracer.
    """
    passes = 0 if count <= _MAX_FUSED_TERMS else (count - 1) // _TERMS_PER_PASS
    num_unrolled = count - passes * _TERMS_PER_PASS  # the first index that the loop takes

    def run_pass(number: jax.Array, carry: Carry) -> Carry:
        start = num_unrolled + number * _TERMS_PER_PASS
        for offset in range(_TERMS_PER_PASS):
            carry = step(start + offset, carry)
        return jax.tree.map(materialize, carry)

    carry = first
    for index in range(1, num_unrolled):
        carry = step(index, carry)
    return lax.fori_loop(0, passes, run_pass, carry) if passes else carry


def fused_sum(term: Callable[[Any], jax.Array], count: int) -> jax.Array:
    """Computes ``term(0) + ... + term(count - 1)``, by ``unrolled_fori_loop``."""
    if not _CHAINS * _CHAINS <= count <= _MAX_FUSED_TERMS:
        return unrolled_fori_loop(lambda index, total: lax.add(total, term(index)), term(0), count)
    # In one long chain, each addition would wait for the last.
    chains = (reduce(lax.add, map(term, range(i, count, _CHAINS))) for i in range(_CHAINS))
    return reduce(lax.add, chains)


def map_range(compute: Callable[[Any], jax.Array], count: int) -> jax.Array:
    """Stacks ``compute(i)`` for each ``i`` below ``count``, compiling it only once."""
    return compute(0)[None] if count == 1 else lax.map(compute, lax.iota("int32", count))

"""Long sums and loops, unrolled as far as XLA's CPU backend compiles them well."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from operator import add
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax

from flax_xla_ops._core.shapes import Index, unravel_index
from flax_xla_ops._lowering.portable.fusion import materialize, schedule_after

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


def sum_by_block(
    term: Callable[..., jax.Array], sizes: Sequence[int], block: Sequence[int], after: jax.Array
) -> jax.Array:
    """Sums ``term(*indices)`` over a grid, in one fused pass for each ``block``, which divides it.

    The sum does not start until ``after`` can be computed: see ``schedule_after``.
    """
    counts = [size // part for size, part in zip(sizes, block, strict=True)]
    offsets = list(np.ndindex(*block))

    def run_pass(number: Index) -> jax.Array:
        corner = [i * size for i, size in zip(unravel_index(number, counts), block, strict=True)]
        return fused_sum(lambda index: term(*map(add, corner, offsets[index])), len(offsets))

    if (passes := math.prod(counts)) == 1:
        return materialize(run_pass(0))
    zero = lax.full_like(jax.eval_shape(lambda: term(*offsets[0])), 0)
    zero = schedule_after(zero, after)
    return lax.fori_loop(0, np.int32(passes), lambda i, y: materialize(y + run_pass(i)), zero)


def map_range(
    compute: Callable[[Any], jax.Array], count: int, after: jax.Array | None = None
) -> jax.Array:
    """Stacks ``compute(i)`` for each ``i`` below ``count``, compiling it only once.

    The stack is not allocated until ``after`` can be computed: see ``schedule_after``.
    """
    if count == 1:
        return compute(0)[None]
    if after is None:
        return lax.map(compute, lax.iota("int32", count))
    one = jax.eval_shape(compute, np.int32(0))

    def put(index: jax.Array, stack: jax.Array) -> jax.Array:
        part = compute(index)
        return lax.dynamic_update_index_in_dim(stack, part, index, 0, allow_negative_indices=False)

    empty = schedule_after(lax.full((count, *one.shape), 0, one.dtype), after)
    return lax.fori_loop(0, np.int32(count), put, empty)

"""Visits the states of a loop last to first, keeping a fixed number of them."""

import itertools
import math
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flax_xla_ops._core.manual_axes import match_vma, varying_axes
from flax_xla_ops.ops._slices import dynamic_update_slice
from flax_xla_ops.ops._while_loop.traced_loop import Loop, State

Carry = TypeVar("Carry")


def fold_backwards(
    visit: Callable[[jax.Array, State, Carry], Carry],
    carry: Carry,
    step: Callable[[State], State],
    first: State,
    count: jax.Array,
    loop: Loop,
) -> Carry:
    """Calls ``visit(running, state, carry)`` on the state before each of ``count`` steps.

    Under ``vmap`` or ``shard_map`` all lanes follow the longest one's schedule. A lane
    that has ended sees its last state again, with ``running`` false.
    """
    while_loop, checkpoints = loop.run, loop.checkpoints

    def advance(position_and_state: tuple[jax.Array, State]) -> tuple[jax.Array, State]:
        position, state = position_and_state
        return position + 1, kept_if(position + 1 < count, step(state), state)

    def add_checkpoint(end: jax.Array, stack: Any) -> Any:
        top, positions, states = stack
        goal = positions[top] + next_stride(end - positions[top], checkpoints - top, checkpoints)
        start = positions[top], [_read(saved, top) for saved in states]
        _, state = while_loop(lambda at: at[0] < goal, advance, start)
        states = [_written(saved, top + 1, x) for saved, x in zip(states, state, strict=True)]
        return top + 1, _written(positions, top + 1, goal), states

    def reverse_one_step(progress: Any) -> Any:
        end, stack, carry = progress
        top, positions, states = while_loop(
            lambda stack: stack[1][stack[0]] < end - 1,
            lambda stack: add_checkpoint(end, stack),
            stack,
        )
        carry = visit(end <= count, [_read(saved, top) for saved in states], carry)
        return end - 1, (top - 1, positions, states), carry

    # One more place holds the state that is being visited.
    states = [lax.broadcast(x, [checkpoints + 1]) for x in first]
    stack = jnp.int32(0), jnp.zeros(checkpoints + 1, "int32"), states
    progress = _longest(count), stack, carry
    return while_loop(lambda progress: progress[0] > 0, reverse_one_step, progress)[2]


def kept_if(keep: jax.Array, new: State, old: State) -> State:
    """``new`` in the lanes where ``keep`` holds. A value that lanes share is always new."""
    return [
        lax.select(*match_vma([keep, a, b])) if varying_axes(keep) <= varying_axes(a) else a
        for a, b in zip(new, old, strict=True)
    ]


def _read(saved: jax.Array, place: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(saved, place, keepdims=False, allow_negative_indices=False)


def _written(saved: jax.Array, place: jax.Array, x: jax.Array) -> jax.Array:
    return dynamic_update_slice(saved, x[None], [place, *[jnp.int32(0)] * x.ndim])


def _longest(count: jax.Array) -> jax.Array:
    most, mesh_axes = _most_under_vmap(count), tuple(varying_axes(count))
    return lax.pmax(most, mesh_axes) if mesh_axes else most


@jax.custom_batching.custom_vmap
def _most_under_vmap(count: jax.Array) -> jax.Array:
    return count


@_most_under_vmap.def_vmap
def _most_of_lanes(_size: int, _batched: Any, counts: jax.Array) -> tuple[jax.Array, bool]:
    return _most_under_vmap(counts.max(initial=0)), False


_MOST_STEPS = 2**31 - 1


def next_stride(steps: jax.Array, free: jax.Array, checkpoints: int) -> jax.Array:
    """How far to advance from the last checkpoint before the next one.

    Args:
        steps: How many steps after the last checkpoint are still to be reversed. At least 2.
        free: How many checkpoints are left for them, counting the last.
        checkpoints: How many there are in all.
    """
    reach = jnp.asarray(_reach(checkpoints))
    repeats = (reach[free] < steps).sum(dtype="int32")
    at_least = jnp.where(repeats < 2, 1, reach[free, repeats - 2])
    return jnp.maximum(at_least, steps - reach[free - 1, repeats])


@cache
def _reach(checkpoints: int) -> np.ndarray:
    """``[s, r]``: how many steps can be reversed."""
    repeats = next(r for r in itertools.count() if math.comb(checkpoints + r, r) >= _MOST_STEPS)
    table = [
        [min(math.comb(s + r, r), _MOST_STEPS) for r in range(repeats + 1)]
        for s in range(checkpoints + 1)
    ]
    return np.array(table, np.int32)

"""Binomial checkpointing: visits a loop's states in reverse, keeping a fixed number of them."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flax_xla_ops._core.manual_axes import varying_axes
from flax_xla_ops.ops._slices import dynamic_update_slice
from flax_xla_ops.ops._while_loop.traced_loop import State, TracedLoop, select_state

Carry = TypeVar("Carry")

Stack: TypeAlias = tuple[jax.Array, jax.Array, State]
"""The index of the top checkpoint, each checkpoint's step number, and their stacked states."""

_MAX_STEPS = 2**31 - 1


def fold_backwards(
    visit: Callable[[jax.Array, State, Carry], Carry],
    carry: Carry,
    step: Callable[[State], State],
    init: State,
    num_steps: jax.Array,
    loop: TracedLoop,
) -> Carry:
    """Calls ``visit(is_running, state, carry)`` on the state before each step, last step first.

    Under ``vmap`` or ``shard_map``, every example follows the schedule of the longest. One that
    has already finished sees its last state again, with ``is_running`` false.
    """
    while_loop, checkpoints = loop.differentiable_while, loop.checkpoints

    def advance(position_and_state: tuple[jax.Array, State]) -> tuple[jax.Array, State]:
        position, state = position_and_state
        return position + 1, select_state(position + 1 < num_steps, step(state), state)

    def push_checkpoint(end: jax.Array, stack: Stack) -> Stack:
        top, positions, states = stack
        goal = positions[top] + _next_stride(end - positions[top], checkpoints - top, checkpoints)
        start = positions[top], [_read(saved, top) for saved in states]
        _, state = while_loop(lambda current: current[0] < goal, advance, start)
        states = [_write(saved, top + 1, x) for saved, x in zip(states, state, strict=True)]
        return top + 1, _write(positions, top + 1, goal), states

    def reverse_one_step(
        progress: tuple[jax.Array, Stack, Carry],
    ) -> tuple[jax.Array, Stack, Carry]:
        end, stack, carry = progress
        top, positions, states = while_loop(
            lambda stack: _top_position(stack) < end - 1,
            lambda stack: push_checkpoint(end, stack),
            stack,
        )
        carry = visit(end <= num_steps, [_read(saved, top) for saved in states], carry)
        return end - 1, (top - 1, positions, states), carry

    # One extra slot holds the state that is being visited.
    states = [lax.broadcast(x, [checkpoints + 1]) for x in init]
    stack = jnp.int32(0), jnp.zeros(checkpoints + 1, "int32"), states
    progress = _max_over_examples(num_steps), stack, carry
    _, _, carry = while_loop(lambda progress: progress[0] > 0, reverse_one_step, progress)
    return carry


def _top_position(stack: Stack) -> jax.Array:
    top, positions, _ = stack
    return positions[top]


def _read(saved: jax.Array, slot: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(saved, slot, keepdims=False, allow_negative_indices=False)


def _write(saved: jax.Array, slot: jax.Array, x: jax.Array) -> jax.Array:
    return dynamic_update_slice(saved, x[None], [slot, *[jnp.int32(0)] * x.ndim])


def _next_stride(steps: jax.Array, free: jax.Array, checkpoints: int) -> jax.Array:
    """Returns how far to advance from the top checkpoint before saving the next one.

    Args:
        steps: How many steps after the top checkpoint are still to be reversed. At least 2.
        free: How many checkpoints are left for them, counting the top one.
        checkpoints: How many there are in all.
    """
    reversible = jnp.asarray(_count_reversible_steps(checkpoints))
    repeats = (reversible[free] < steps).sum(dtype="int32")
    at_least = jnp.where(repeats < 2, 1, reversible[free, repeats - 2])
    return jnp.maximum(at_least, steps - reversible[free - 1, repeats])


@cache
def _count_reversible_steps(checkpoints: int) -> np.ndarray:
    """Tabulates how many steps ``s`` checkpoints can reverse with at most ``r`` reruns of each."""
    repeats = next(r for r in itertools.count() if math.comb(checkpoints + r, r) >= _MAX_STEPS)
    table = [
        [min(math.comb(s + r, r), _MAX_STEPS) for r in range(repeats + 1)]
        for s in range(checkpoints + 1)
    ]
    return np.array(table, np.int32)


def _max_over_examples(count: jax.Array) -> jax.Array:
    """Returns the maximum of ``count`` over every enclosing ``vmap`` and ``shard_map``."""
    largest, mesh_axes = _max_over_vmap(count), tuple(varying_axes(count))
    return lax.pmax(largest, mesh_axes) if mesh_axes else largest


@jax.custom_batching.custom_vmap
def _max_over_vmap(count: jax.Array) -> jax.Array:
    return count


@_max_over_vmap.def_vmap
def _max_over_vmap_rule(
    _axis_size: int, _in_batched: Sequence[bool], counts: jax.Array
) -> tuple[jax.Array, bool]:
    return _max_over_vmap(counts.max(initial=0)), False

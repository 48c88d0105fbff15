"""A loop's derivative and its transpose. Both know its step count and its operands."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import partial_eval

from flax_xla_ops._core.dtypes import upcast
from flax_xla_ops._core.pytrees import replace_where
from flax_xla_ops.ops._while_loop.checkpointing import fold_backwards, kept_if
from flax_xla_ops.ops._while_loop.traced_loop import Loop, State


def push_forward(loop: Loop, moving: list[bool], known: Any, tangents: Any) -> State:
    """From the tangents of the ``moving`` operands to those of the last state."""
    _, *operands = known
    closed_over, first = operands[: loop.closed_over], operands[loop.closed_over :]
    fixed = sum(moving[: loop.closed_over])

    def step(carry: tuple[State, State]) -> tuple[State, State]:
        current = [*closed_over, *carry[0]]
        directions = [*tangents[:fixed], *carry[1]]
        stepping = _stepping(loop, moving, current)
        _, pushed, state = jax.jvp(
            stepping, list(compress(current, moving)), directions, has_aux=True
        )
        return state, pushed

    start = first, list(tangents[fixed:])
    return loop.run(lambda carry: loop.goes_on(operands, carry[0]), step, start)[1]


def pull_back(loop: Loop, moving: list[bool], known: Any, cotangents: Any) -> State:
    """The transpose of ``push_forward``."""
    count, *operands = known
    closed_over, first = operands[: loop.closed_over], operands[loop.closed_over :]
    seeds = replace_where([None] * len(first), moving[loop.closed_over :], cotangents)
    needed = _needed(loop, [seed is not None for seed in seeds])
    live = [a and b for a, b in zip(moving, needed, strict=True)]
    fixed = sum(live[: loop.closed_over])
    pairs = zip(operands, [*[None] * loop.closed_over, *seeds], strict=True)
    dense = [jnp.zeros_like(x) if seed is None else seed for x, seed in pairs]
    start = list(compress(dense, live))

    def visit(running: jax.Array, state: State, carry: tuple[State, State]) -> tuple[State, State]:
        totals, later = carry
        current = [*closed_over, *state]
        _, pull, _ = jax.vjp(
            _stepping(loop, live, current), *list(compress(current, live)), has_aux=True
        )
        pulled = pull(kept_if(running, later, list(map(jnp.zeros_like, later))))
        totals = [total + upcast(part) for total, part in zip(totals, pulled[:fixed], strict=True)]
        return totals, kept_if(running, list(pulled[fixed:]), later)

    carry = list(map(upcast, start[:fixed])), start[fixed:]
    totals, earliest = fold_backwards(
        visit, carry, partial(loop.step, operands), first, count, loop
    )
    totals = [total.astype(x.dtype) for total, x in zip(totals, start, strict=False)]
    # A lane that never ran has no state at which the step is known to be differentiable.
    totals = kept_if(count > 0, totals, start[:fixed])
    return list(compress(replace_where(dense, live, [*totals, *earliest]), moving))


def _needed(loop: Loop, used: list[bool]) -> list[bool]:
    """Which operands the ``used`` parts of the last state depend on, over any number of steps.

    A residual norm that only the condition reads is not among them. That matters, because
    its derivative is infinite once the loop has converged.
    """
    _, read = partial_eval.dce_jaxpr(loop.body_jaxpr.jaxpr, used)
    more = [a or b for a, b in zip(used, read[loop.body_nconsts :], strict=True)]
    if more != used:
        return _needed(loop, more)
    return [*[False] * loop.cond_nconsts, *read[: loop.body_nconsts], *used]


def _stepping(loop: Loop, flags: Sequence[bool], operands: Sequence[Any]) -> Callable[..., Any]:
    """One step, from the flagged operands to the flagged state, with all the state beside."""

    def step(*varied: jax.Array) -> tuple[State, State]:
        current = replace_where(operands, flags, varied)
        state = loop.step(current, loop.split(current)[2])
        return list(compress(state, loop.split(flags)[2])), state

    return step

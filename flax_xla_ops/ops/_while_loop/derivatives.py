"""A loop's linearisation and its transpose.

The residuals of both are the number of steps, followed by the loop's operands. ``nonzero`` flags
the operands that have a tangent.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress

import jax
import jax.numpy as jnp

from flax_xla_ops._core import compat
from flax_xla_ops._core.dtypes import upcast
from flax_xla_ops._core.pytrees import replace_where
from flax_xla_ops.ops._while_loop.checkpointing import fold_backwards
from flax_xla_ops.ops._while_loop.traced_loop import State, TracedLoop, select_state


def push_forward(
    loop: TracedLoop,
    nonzero: list[bool],
    residuals: Sequence[jax.Array],
    tangents: Sequence[jax.Array],
) -> State:
    """Maps the tangents of the ``nonzero`` operands to those of the final state."""
    _, *operands = residuals
    consts, init = loop.consts_of(operands), loop.state_of(operands)
    num_consts = sum(loop.consts_of(nonzero))
    const_tangents, init_tangents = tangents[:num_consts], list(tangents[num_consts:])

    def step(carry: tuple[State, State]) -> tuple[State, State]:
        state, state_tangents = carry
        current = [*consts, *state]
        _, state_tangents, state = jax.jvp(
            _restrict_body(loop, nonzero, current),
            list(compress(current, nonzero)),
            [*const_tangents, *state_tangents],
            has_aux=True,
        )
        return state, state_tangents

    _, final_tangents = loop.differentiable_while(
        lambda carry: loop.cond(operands, carry[0]), step, (init, init_tangents)
    )
    return final_tangents


def pull_back(
    loop: TracedLoop,
    nonzero: list[bool],
    residuals: Sequence[jax.Array],
    cotangents: Sequence[jax.Array | None],
) -> State:
    """Transposes ``push_forward``. The cotangent of an unused output is ``None``."""
    num_steps, *operands = residuals
    consts, init = loop.consts_of(operands), loop.state_of(operands)
    final_cts = replace_where([None] * len(init), loop.state_of(nonzero), cotangents)
    needed = _find_needed_operands(loop, [ct is not None for ct in final_cts])
    live = [a and b for a, b in zip(nonzero, needed, strict=True)]
    num_consts = sum(loop.consts_of(live))
    all_cts = [
        jnp.zeros_like(x) if ct is None else ct
        for x, ct in zip(operands, [*[None] * loop.num_consts, *final_cts], strict=True)
    ]
    live_cts = list(compress(all_cts, live))
    const_zeros, state_cts = live_cts[:num_consts], live_cts[num_consts:]

    def step_back(
        is_running: jax.Array, state: State, carry: tuple[State, State]
    ) -> tuple[State, State]:
        const_cts, state_cts = carry
        current = [*consts, *state]
        body = _restrict_body(loop, live, current)
        _, body_vjp, _ = jax.vjp(body, *compress(current, live), has_aux=True)
        cts = body_vjp(select_state(is_running, state_cts, list(map(jnp.zeros_like, state_cts))))
        const_cts = [a + upcast(b) for a, b in zip(const_cts, cts[:num_consts], strict=True)]
        return const_cts, select_state(is_running, list(cts[num_consts:]), state_cts)

    carry = list(map(upcast, const_zeros)), state_cts  # The sums over steps are in float32.
    const_cts, init_cts = fold_backwards(
        step_back, carry, partial(loop.body, operands), init, num_steps, loop
    )
    const_cts = [ct.astype(zero.dtype) for ct, zero in zip(const_cts, const_zeros, strict=True)]
    # An example that took no step has no state at which the body is known to be differentiable.
    const_cts = select_state(num_steps > 0, const_cts, const_zeros)
    return list(compress(replace_where(all_cts, live, [*const_cts, *init_cts]), nonzero))


def _find_needed_operands(loop: TracedLoop, used: list[bool]) -> list[bool]:
    """Returns which operands the ``used`` parts of the final state depend on, over any steps.

    A residual norm that only the condition reads is not among them. That matters, because
    its derivative is infinite once the loop has converged.
    """
    _, read = compat.dce_jaxpr(loop.body_jaxpr.jaxpr, used)
    used_or_read = [a or b for a, b in zip(used, read[loop.body_nconsts :], strict=True)]
    if used_or_read != used:
        return _find_needed_operands(loop, used_or_read)
    return [*[False] * loop.cond_nconsts, *read[: loop.body_nconsts], *used]


def _restrict_body(
    loop: TracedLoop, flags: Sequence[bool], operands: Sequence[jax.Array]
) -> Callable[..., tuple[State, State]]:
    """Returns the body as a map from the flagged operands to ``(flagged state, full state)``."""

    def body(*flagged: jax.Array) -> tuple[State, State]:
        current = replace_where(operands, flags, flagged)
        state = loop.body(current, loop.state_of(current))
        return list(compress(state, loop.state_of(flags))), state

    return body

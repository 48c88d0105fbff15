"""``while_loop`` and its derivative rule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun, primitives
from jax.interpreters import partial_eval

from flax_xla_ops._core.arguments import integer
from flax_xla_ops._core.dtypes import widened
from flax_xla_ops._core.linear import chosen, jvp_of_chosen, linear_map, replaced
from flax_xla_ops._core.twin import swapping
from flax_xla_ops.ops.loops.reversal import State, fold_backwards, kept_if

Carry = TypeVar("Carry")


def while_loop(
    cond_fun: Callable[[Carry], Any],
    body_fun: Callable[[Carry], Carry],
    init_val: Carry,
    *,
    checkpoints: int = 64,
) -> Carry:
    """``lax.while_loop``, with reverse mode and no bound on the number of steps.

    The backward pass keeps ``checkpoints`` copies of the state, however long the loop
    runs, and recomputes the others. With the default it reruns each step about 1.9 times
    in a loop of 1,000, and 3.5 times in one of 100,000. Effects in the body are rerun too.
    Undifferentiated, it is lax's loop.

    Args:
        cond_fun: Whether to take another step. It gets no gradient.
        body_fun: One step. Values that it closes over get gradients.
        init_val: Any pytree of arrays.
        checkpoints: At least 4. More recompute less.

    Example:
        >>> square_until_ten = lambda x: ops.while_loop(lambda x: x < 10, lambda x: x * x, x)
        >>> print(jax.grad(square_until_ten)(2.0))
        32.0
    """
    checkpoints = integer("checkpoints", checkpoints, least=4)

    def differentiable(*operands: Any, **params: Any) -> State:
        return _jitted(_Loop(checkpoints=checkpoints, **params), *operands)

    stock = partial(lax.while_loop, cond_fun, body_fun)
    return swapping(primitives.while_p, differentiable, stock, init_val)


@dataclass(frozen=True)
class _Loop:
    """lax's loop. Its operands are what the two functions close over, then the state."""

    cond_jaxpr: ClosedJaxpr
    body_jaxpr: ClosedJaxpr
    cond_nconsts: int
    body_nconsts: int
    checkpoints: int

    def split(self, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        a, b = self.cond_nconsts, self.cond_nconsts + self.body_nconsts
        return list(operands[:a]), list(operands[a:b]), list(operands[b:])

    def goes_on(self, operands: Sequence[Any], state: State) -> jax.Array:
        return jaxpr_as_fun(self.cond_jaxpr)(*self.split(operands)[0], *state)[0]

    def step(self, operands: Sequence[Any], state: State) -> State:
        return list(
            map(jnp.asarray, jaxpr_as_fun(self.body_jaxpr)(*self.split(operands)[1], *state))
        )

    @property
    def run(self) -> Callable[..., Any]:
        return partial(while_loop, checkpoints=self.checkpoints)

    def stock(self, *operands: Any) -> State:
        goes_on, step = partial(self.goes_on, operands), partial(self.step, operands)
        return lax.while_loop(goes_on, step, self.split(operands)[2])

    def counted(self, operands: Sequence[Any]) -> tuple[jax.Array, State]:
        """How many steps it takes, and its last state."""
        first = self.split(operands)[2]
        zero = self.goes_on(operands, first).astype("int32") * 0  # placed as the condition is
        return self.run(
            lambda at: self.goes_on(operands, at[1]),
            lambda at: (at[0] + 1, self.step(operands, at[1])),
            (zero, first),
        )


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _loop(loop: _Loop, *operands: Any) -> State:
    return loop.stock(*operands)


_jitted = jax.jit(_loop, static_argnums=0)


@partial(_loop.defjvp, symbolic_zeros=True)
def _loop_jvp(loop: _Loop, primals: Any, tangents: Any) -> tuple[State, list[Any]]:
    count, last = loop.counted(primals)
    zeros = [SymbolicZero(jax.typeof(x).to_tangent_aval()) for x in last]
    given = [_is_given(tangent) for tangent in tangents]
    given[: loop.cond_nconsts] = [False] * loop.cond_nconsts
    reached = _reached(loop, primals, given, chosen(tangents, given))
    if not any(reached):
        return last, zeros
    moving = [*given[: loop.cond_nconsts + loop.body_nconsts], *reached]
    pairs = zip(chosen(primals, moving), chosen(tangents, moving), strict=True)
    dense = [tangent if _is_given(tangent) else jnp.zeros_like(x) for x, tangent in pairs]
    maps = partial(_push_forward, loop, moving), partial(_pull_back, loop, moving)
    return last, replaced(zeros, reached, linear_map(*maps, [count, *primals], dense))


def _is_given(tangent: Any) -> bool:
    return not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0


def _reached(loop: _Loop, primals: Any, given: list[bool], tangents: Any) -> list[bool]:
    """Which parts of the state the tangents ever reach.

    The others stay out of the derivative, where they could only add ``0 * inf``.
    """
    reached = loop.split(given)[2]

    @jax.custom_jvp
    def probe(state: State) -> State:
        return state

    @partial(probe.defjvp, symbolic_zeros=True)
    def record(primals: Any, tangents: Any) -> Any:
        reached[:] = [was or _is_given(t) for was, t in zip(reached, tangents[0], strict=True)]
        return primals[0], tangents[0]

    def differentiate(primals: Any, tangents: Any) -> None:
        jvp_of_chosen(lambda *operands: probe(loop.stock(*operands)), primals, given, tangents)

    jax.eval_shape(differentiate, primals, tangents)
    return reached


def _needed(loop: _Loop, used: list[bool]) -> list[bool]:
    """Which operands the ``used`` parts of the last state depend on, over any number of steps.

    A residual norm that only the condition reads is not among them. That matters, because
    its derivative is infinite once the loop has converged.
    """
    _, read = partial_eval.dce_jaxpr(loop.body_jaxpr.jaxpr, used)
    more = [a or b for a, b in zip(used, read[loop.body_nconsts :], strict=True)]
    if more != used:
        return _needed(loop, more)
    return [*[False] * loop.cond_nconsts, *read[: loop.body_nconsts], *used]


def _stepping(loop: _Loop, flags: Sequence[bool], operands: Sequence[Any]) -> Callable[..., Any]:
    """One step, from the flagged operands to the flagged state, with all the state beside."""

    def step(*varied: jax.Array) -> tuple[State, State]:
        current = replaced(operands, flags, varied)
        state = loop.step(current, loop.split(current)[2])
        return chosen(state, loop.split(flags)[2]), state

    return step


def _push_forward(loop: _Loop, moving: list[bool], known: Any, tangents: Any) -> State:
    _, *operands = known
    first = loop.split(operands)[2]
    closed_over = operands[: -len(first)]
    fixed = sum(moving[: -len(first)])

    def step(carry: tuple[State, State]) -> tuple[State, State]:
        current = [*closed_over, *carry[0]]
        directions = [*tangents[:fixed], *carry[1]]
        stepping = _stepping(loop, moving, current)
        _, pushed, state = jax.jvp(stepping, chosen(current, moving), directions, has_aux=True)
        return state, pushed

    start = first, list(tangents[fixed:])
    return loop.run(lambda carry: loop.goes_on(operands, carry[0]), step, start)[1]


def _pull_back(loop: _Loop, moving: list[bool], known: Any, cotangents: Any) -> State:
    count, *operands = known
    first = loop.split(operands)[2]
    closed_over = operands[: -len(first)]
    seeds = replaced(
        [None] * len(operands), [*[False] * len(closed_over), *moving[-len(first) :]], cotangents
    )
    needed = _needed(loop, [seed is not None for seed in seeds[-len(first) :]])
    live = [a and b for a, b in zip(moving, needed, strict=True)]
    fixed = sum(live[: -len(first)])
    dense = [
        jnp.zeros_like(x) if seed is None else seed for x, seed in zip(operands, seeds, strict=True)
    ]
    start = chosen(dense, live)

    def visit(running: jax.Array, state: State, carry: tuple[State, State]) -> tuple[State, State]:
        totals, later = carry
        current = [*closed_over, *state]
        _, pull, _ = jax.vjp(_stepping(loop, live, current), *chosen(current, live), has_aux=True)
        pulled = pull(kept_if(running, later, list(map(jnp.zeros_like, later))))
        totals = [total + widened(part) for total, part in zip(totals, pulled[:fixed], strict=True)]
        return totals, kept_if(running, list(pulled[fixed:]), later)

    carry = list(map(widened, start[:fixed])), start[fixed:]
    step = partial(loop.step, operands)
    totals, earliest = fold_backwards(visit, carry, step, first, count, loop.checkpoints, loop.run)
    totals = [total.astype(x.dtype) for total, x in zip(totals, start, strict=False)]
    # A lane that never ran has no state at which the step is known to be differentiable.
    totals = kept_if(count > 0, totals, start[:fixed])
    return chosen(replaced(dense, live, [*totals, *earliest]), moving)

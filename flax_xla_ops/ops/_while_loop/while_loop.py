"""``while_loop`` and its derivative rule."""

from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import primitives

from flax_xla_ops._core.arguments import parse_int
from flax_xla_ops._core.jaxprs import call_replacing_primitive
from flax_xla_ops._core.primitives.linear_map import linear_map
from flax_xla_ops._core.primitives.rules import jvp_wrt
from flax_xla_ops._core.pytrees import replace_where
from flax_xla_ops.ops._while_loop.derivatives import pull_back, push_forward
from flax_xla_ops.ops._while_loop.traced_loop import Loop, State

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
    Undifferentiated, or if it uses a ``jax.Ref``, it is lax's loop.

    Args:
        cond_fun: Whether to take another step. It gets no gradient.
        body_fun: One step. Values that it closes over get gradients.
        init_val: Any pytree of arrays.
        checkpoints: At least 4. More recompute less.

    Examples:
        >>> square_until_ten = lambda x: ops.while_loop(lambda x: x < 10, lambda x: x * x, x)
        >>> print(jax.grad(square_until_ten)(2.0))
        32.0
    """
    checkpoints = parse_int("checkpoints", checkpoints, least=4)

    def differentiable(*operands: Any, **params: Any) -> State:
        if any(isinstance(jax.typeof(x), jax.ref.AbstractRef) for x in operands):
            return primitives.while_p.bind(*operands, **params)  # steps that write cannot be rerun
        return _jitted(Loop(while_loop, checkpoints, **params), *operands)

    stock = partial(lax.while_loop, cond_fun, body_fun)
    return call_replacing_primitive(primitives.while_p, differentiable, stock, init_val)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _loop(loop: Loop, *operands: Any) -> State:
    return loop.stock(*operands)


_jitted = jax.jit(_loop, static_argnums=0)


@partial(_loop.defjvp, symbolic_zeros=True)
def _loop_jvp(loop: Loop, primals: Any, tangents: Any) -> tuple[State, list[Any]]:
    count, last = loop.counted(primals)
    zeros = [SymbolicZero(jax.typeof(x).to_tangent_aval()) for x in last]
    given = [_is_given(tangent) for tangent in tangents]
    given[: loop.cond_nconsts] = [False] * loop.cond_nconsts
    reached = _reached(loop, primals, given, list(compress(tangents, given)))
    if not any(reached):
        return last, zeros
    moving = [*given[: loop.closed_over], *reached]
    pairs = zip(list(compress(primals, moving)), list(compress(tangents, moving)), strict=True)
    dense = [tangent if _is_given(tangent) else jnp.zeros_like(x) for x, tangent in pairs]
    maps = partial(push_forward, loop, moving), partial(pull_back, loop, moving)
    return last, replace_where(zeros, reached, linear_map(*maps, [count, *primals], dense))


def _is_given(tangent: Any) -> bool:
    return not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0


def _reached(loop: Loop, primals: Any, given: list[bool], tangents: Any) -> list[bool]:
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
        jvp_wrt(lambda *operands: probe(loop.stock(*operands)), primals, given, tangents)

    jax.eval_shape(differentiate, primals, tangents)
    return reached

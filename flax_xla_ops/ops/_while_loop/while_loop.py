"""``while_loop`` and its derivative rule."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import primitives
from jax.typing import ArrayLike

from flax_xla_ops._core import compat
from flax_xla_ops._core.arguments import parse_int
from flax_xla_ops._core.jaxprs import call_replacing_primitive
from flax_xla_ops._core.primitives.linear_map import linear_map
from flax_xla_ops._core.primitives.rules import is_nonzero_tangent, jvp_wrt
from flax_xla_ops._core.pytrees import replace_where
from flax_xla_ops._core.types import PyTree
from flax_xla_ops.ops._while_loop.derivatives import pull_back, push_forward
from flax_xla_ops.ops._while_loop.traced_loop import State, TracedLoop

Carry = TypeVar("Carry")
Tangent: TypeAlias = jax.Array | SymbolicZero


def while_loop(
    cond_fun: Callable[[Carry], ArrayLike],
    body_fun: Callable[[Carry], Carry],
    init_val: Carry,
    *,
    checkpoints: int = 64,
) -> Carry:
    """Runs ``lax.while_loop``, with reverse mode and no bound on the number of steps.

    The backward pass keeps ``checkpoints`` copies of the state, however long the loop
    runs, and recomputes the others. With the default it reruns each step about 1.9 times
    in a loop of 1,000, and 3.5 times in one of 100,000. Effects in the body are rerun too.
    If it is not differentiated, or if it uses a ``jax.Ref``, it is lax's loop.

    Args:
        cond_fun: Returns whether to take another step. It gets no gradient.
        body_fun: Takes one step. Values that it closes over get gradients.
        init_val: The initial state, which is any pytree of arrays.
        checkpoints: How many states to keep, at least 4. More checkpoints mean less
            recomputation.

    Returns:
        The first state for which ``cond_fun`` is false.

    Raises:
        ValueError: If ``checkpoints`` is not an integer of at least 4.

    Examples:
        >>> square_until_ten = lambda x: ops.while_loop(lambda x: x < 10, lambda x: x * x, x)
        >>> print(jax.grad(square_until_ten)(2.0))
        32.0
    """
    checkpoints = parse_int("checkpoints", checkpoints, minimum=4)

    def bind_differentiable(*operands: jax.Array, **params: Any) -> State:
        if any(isinstance(jax.typeof(x), jax.ref.AbstractRef) for x in operands):
            # A step that writes to a Ref cannot be recomputed.
            return primitives.while_p.bind(*operands, **params)
        loop = TracedLoop(while_loop, checkpoints, *compat.unpack_while_params(params))
        return _jitted_loop(loop, *operands)

    stock = partial(lax.while_loop, cond_fun, body_fun)
    return call_replacing_primitive(primitives.while_p, bind_differentiable, stock, init_val)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _loop(loop: TracedLoop, *operands: jax.Array) -> State:
    return loop.run_stock(*operands)


_jitted_loop = jax.jit(_loop, static_argnums=0)


@partial(_loop.defjvp, symbolic_zeros=True)
def _loop_jvp(
    loop: TracedLoop, primals: Sequence[jax.Array], tangents: Sequence[Tangent]
) -> tuple[State, PyTree]:
    num_steps, final = loop.run_counting_steps(primals)
    zeros = [SymbolicZero(jax.typeof(x).to_tangent_aval()) for x in final]
    nonzero_in = [is_nonzero_tangent(tangent) for tangent in tangents]
    nonzero_in[: loop.cond_nconsts] = [False] * loop.cond_nconsts  # The condition has no gradient.
    nonzero_out = _find_nonzero_outputs(loop, primals, tangents, nonzero_in)
    if not any(nonzero_out):
        return final, zeros

    nonzero = [*nonzero_in[: loop.num_consts], *nonzero_out]
    instantiated: list[PyTree] = [
        tangent if is_nonzero_tangent(tangent) else jnp.zeros_like(x)
        for x, tangent in compress(zip(primals, tangents, strict=True), nonzero)
    ]
    maps = partial(push_forward, loop, nonzero), partial(pull_back, loop, nonzero)
    final_tangents = linear_map(*maps, [num_steps, *primals], instantiated)
    return final, replace_where(zeros, nonzero_out, final_tangents)


def _find_nonzero_outputs(
    loop: TracedLoop, primals: Sequence[jax.Array], tangents: Sequence[Tangent], nonzero: list[bool]
) -> list[bool]:
    """Returns which parts of the state ever get a nonzero tangent, by asking lax's own JVP.

    The others stay out of the derivative, where they could only add ``0 * inf``.
    """
    nonzero_out = loop.state_of(nonzero)

    @jax.custom_jvp
    def probe(state: State) -> State:
        return state

    @partial(probe.defjvp, symbolic_zeros=True)
    def record(primals: tuple[State], tangents: tuple[list[Tangent]]) -> tuple[State, PyTree]:
        pairs = zip(nonzero_out, tangents[0], strict=True)
        nonzero_out[:] = [flag or is_nonzero_tangent(tangent) for flag, tangent in pairs]
        return primals[0], tangents[0]

    def differentiate(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> None:
        jvp_wrt(lambda *operands: probe(loop.run_stock(*operands)), primals, nonzero, tangents)

    jax.eval_shape(differentiate, primals, list(compress(tangents, nonzero)))
    return nonzero_out

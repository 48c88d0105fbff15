"""Conditionals and loops. Values that their functions close over get gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from flax_xla_ops import ops
from flax_xla_ops._core.manual_axes import match_vma, varying_axes
from flax_xla_ops.xla._arguments import checks as check
from flax_xla_ops.xla._arguments.functions import Function, adapted, as_list
from flax_xla_ops.xla._decorators import blaming, xla_op


@xla_op
def xla_if(
    cond: ArrayLike,
    inputs: Sequence[ArrayLike],
    then_branch: Callable[..., Any],
    else_branch: Callable[..., Any],
    Tout: Sequence[DTypeLike],
    name: str | None = None,
) -> list[jax.Array]:
    """Calls one branch on ``*inputs``. Both return arrays of the dtypes ``Tout``."""
    holds = check.scalar("cond", check.array("cond", cond, "booleans"))
    given = (check.dtype_of("Tout", dtype) for dtype in check.listed("Tout", Tout))
    dtypes = tuple(map(jax.dtypes.canonicalize_dtype, given))
    then = adapted("then_branch", then_branch, _branch, dtypes)
    otherwise = adapted("else_branch", else_branch, _branch, dtypes)
    arrays = check.array_list("inputs", inputs)
    with blaming("with then_branch and else_branch"):
        if jax.sharding.get_abstract_mesh().manual_axes:
            return _if_on_shards(holds, then, otherwise, arrays)
        return lax.cond(holds, then, otherwise, arrays)


@xla_op
def xla_while(
    input: Sequence[ArrayLike],
    cond: Callable[..., Any],
    body: Callable[..., Any],
    name: str | None = None,
) -> list[jax.Array]:
    """``ops.while_loop``, with functions that take ``*input``.

    A scalar condition holds when it is not zero, and an array when it is not empty.

    Examples:
        >>> power = lambda x: xla_while([x], lambda x: x < 10, lambda x: x * x)[0]
        >>> print(*jax.value_and_grad(power)(2.0))
        16.0 32.0
    """
    state = check.array_list("input", input)
    holds, step = adapted("cond", cond, _holds), adapted("body", body, _step)
    if jax.sharding.get_abstract_mesh().manual_axes:
        state = _settled(holds, step, state)
        step = _varying_like(step, state)
    return ops.while_loop(holds, step, state)


@xla_op
def xla_optimization_barrier(
    input: Sequence[ArrayLike], name: str | None = None
) -> list[jax.Array]:
    """The same arrays. XLA moves no computation across it."""
    return lax.optimization_barrier(check.array_list("input", input))


def _if_on_shards(holds: jax.Array, then: Function, otherwise: Function, inputs: Any) -> Any:
    if not varying_axes(holds):
        results = [jax.make_jaxpr(branch)(inputs).out_avals for branch in (then, otherwise)]
        branches = (_varying_like(branch, *results) for branch in (then, otherwise))
        return lax.cond(holds, *branches, inputs)

    # A collective in a branch, as a replicated value's gradient is, would wait for ever on the
    # devices that take the other. So every device runs both.
    def run(branch: Function, taken: jax.Array) -> list[jax.Array]:
        return branch([jnp.where(taken, x, lax.stop_gradient(x)) for x in inputs])

    pairs = list(zip(run(then, holds), run(otherwise, ~holds), strict=True))
    for a, b in pairs:
        check.one_shape({"then_branch's result": a, "else_branch's": b})
    return [jnp.where(holds, a, b) for a, b in pairs]


def _settled(holds: Function, step: Function, state: list[jax.Array]) -> list[jax.Array]:
    """``state``, typed as differing wherever it will after some steps."""
    condition, *after = jax.make_jaxpr(lambda state: [holds(state), *step(state)])(state).out_avals
    pairs = zip(state, after, strict=True)
    wider = [match_vma([x], varying_axes(condition, later))[0] for x, later in pairs]
    same = list(map(varying_axes, wider)) == list(map(varying_axes, state))
    return state if same else _settled(holds, step, wider)


def _varying_like(f: Function, *lists: Sequence[Any]) -> Function:
    axes = [varying_axes(*alike) for alike in zip(*lists, strict=True)]
    return lambda inputs: [match_vma([y], a)[0] for y, a in zip(f(inputs), axes, strict=True)]


def _branch(branch: Function, dtypes: Sequence[np.dtype], inputs: list[Any]) -> list[jax.Array]:
    return _typed(branch(*inputs), dtypes, "Tout")


def _step(body: Function, state: list[jax.Array]) -> list[jax.Array]:
    returned, dtypes = as_list(body(*state)), [x.dtype for x in state]
    for index, (x, result) in enumerate(zip(state, returned, strict=False)):
        if check.is_weak_scalar(x):  # lax gives a Python number the dtype that it ends up with
            dtypes[index] = jnp.result_type(x, check.array(f"result {index}", result))
    results = _typed(returned, dtypes, "input")
    for index, pair in enumerate(zip(state, results, strict=True)):
        check.one_shape(dict(zip((f"input[{index}]", f"result {index}"), pair, strict=True)))
    return results


def _typed(returned: Any, dtypes: Sequence[np.dtype], source: str) -> list[jax.Array]:
    results = as_list(returned)
    if len(results) != len(dtypes):
        raise ValueError(f"it returns {len(results)} arrays, but {source} has {len(dtypes)}.")
    return [
        check.of_dtype(f"result {index}", x, dtype, f"as in {source}")
        for index, (x, dtype) in enumerate(zip(results, dtypes, strict=True))
    ]


def _holds(cond: Function, state: list[jax.Array]) -> Any:
    results = as_list(cond(*state))
    if len(results) != 1:
        raise ValueError(f"it returns {len(results)} arrays. Return one boolean scalar.")
    result = check.array("its result", results[0])
    return result.size != 0 if result.ndim else result.astype(bool)

"""Conditionals, loops and the optimisation barrier."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from flax_xla_ops import ops
from flax_xla_ops._core.manual_axes import match_vma, varying_axes
from flax_xla_ops._core.pytrees import as_list
from flax_xla_ops._core.types import PyTree
from flax_xla_ops.xla._arguments import checks as check
from flax_xla_ops.xla._arguments.dtypes import is_weak_scalar
from flax_xla_ops.xla._arguments.errors import prefix_errors
from flax_xla_ops.xla._arguments.functions import wrap_function
from flax_xla_ops.xla._arguments.types import VariadicFunction
from flax_xla_ops.xla._decorators import xla_op

_Arrays: TypeAlias = list[jax.Array]
_ListFunction: TypeAlias = Callable[[_Arrays], _Arrays]
"""A branch or a loop body, in lax's calling convention."""


@xla_op
def xla_if(
    cond: ArrayLike,
    inputs: Sequence[ArrayLike],
    then_branch: VariadicFunction,
    else_branch: VariadicFunction,
    Tout: Sequence[DTypeLike],
    name: str | None = None,
) -> list[jax.Array]:
    """Calls one of two branches on ``*inputs``, as ``lax.cond`` does.

    Values that a branch closes over get gradients. If ``cond`` varies over devices, every device
    runs both branches, so that none waits for another in a collective.

    Args:
        cond: A boolean scalar.
        inputs: A list of arrays.
        then_branch: The function for a true ``cond``. It returns an array or a sequence of them.
        else_branch: The function for a false ``cond``. Its results have the same shapes.
        Tout: The dtype of each result.
        name: An optional ``jax.named_scope`` for the op.

    Returns:
        The chosen branch's results, as a list.

    Examples:
        >>> print(*xla_if(True, [jnp.array([1, 2])], jnp.negative, jnp.square, ["int32"]))
        [-1 -2]
    """
    predicate = check.scalar("cond", check.array("cond", cond, "booleans"))
    dtypes = tuple(
        jax.dtypes.canonicalize_dtype(check.dtype("Tout", dtype))
        for dtype in check.sequence("Tout", Tout)
    )
    if_true = wrap_function("then_branch", then_branch, _call_branch, dtypes)
    if_false = wrap_function("else_branch", else_branch, _call_branch, dtypes)
    operands = check.array_list("inputs", inputs)
    with prefix_errors("with then_branch and else_branch"):
        if jax.sharding.get_abstract_mesh().manual_axes:
            return _cond_per_shard(predicate, if_true, if_false, operands)
        return lax.cond(predicate, if_true, if_false, operands)


@xla_op
def xla_while(
    input: Sequence[ArrayLike],
    cond: VariadicFunction,
    body: VariadicFunction,
    name: str | None = None,
) -> list[jax.Array]:
    """Applies ``body`` for as long as ``cond`` is true, as ``ops.while_loop`` does.

    It supports reverse mode, and values that ``body`` closes over get gradients.

    Args:
        input: The initial state, a list of arrays.
        cond: Takes the state as separate arguments. A scalar result is true when it is not zero,
            and any other array when it is not empty.
        body: Takes the state as separate arguments, and returns the next one, with the same shapes
            and dtypes.
        name: An optional ``jax.named_scope`` for the op.

    Returns:
        The final state, as a list.

    Examples:
        >>> power = lambda x: xla_while([x], lambda x: x < 10, lambda x: x * x)[0]
        >>> print(*jax.value_and_grad(power)(2.0))
        16.0 32.0
    """
    state = check.array_list("input", input)
    cond_fun = wrap_function("cond", cond, _call_cond)
    body_fun = wrap_function("body", body, _call_body)
    if jax.sharding.get_abstract_mesh().manual_axes:
        state = _match_vma_to_fixed_point(cond_fun, body_fun, state)
        body_fun = _match_result_vma(body_fun, state)
    return ops.while_loop(cond_fun, body_fun, state)


@xla_op
def xla_optimization_barrier(
    input: Sequence[ArrayLike], name: str | None = None
) -> list[jax.Array]:
    """Returns its input, and stops XLA from moving any computation across this point.

    Args:
        input: A list of arrays.
        name: An optional ``jax.named_scope`` for the op.

    Returns:
        The same arrays, as a list.

    Examples:
        >>> print(*xla_optimization_barrier([jnp.array([1, 2]), jnp.array(3.0)]))
        [1 2] 3.0
    """
    return lax.optimization_barrier(check.array_list("input", input))


# Calling users' functions


def _call_branch(branch: VariadicFunction, dtypes: Sequence[np.dtype], inputs: _Arrays) -> _Arrays:
    return _check_results(as_list(branch(*inputs)), dtypes, "Tout")


def _call_cond(cond: VariadicFunction, state: _Arrays) -> ArrayLike:
    results = as_list(cond(*state))
    if len(results) != 1:
        raise ValueError(f"it returns {len(results)} arrays. Return one boolean scalar.")
    result = check.array("its result", results[0])
    return result.size != 0 if result.ndim else result.astype(bool)


def _call_body(body: VariadicFunction, state: _Arrays) -> _Arrays:
    results, dtypes = as_list(body(*state)), [x.dtype for x in state]
    for i, (x, result) in enumerate(zip(state, results, strict=False)):
        if is_weak_scalar(x):  # lax promotes a Python number to the dtype that the body gives it
            dtypes[i] = jnp.result_type(x, check.array(f"result {i}", result))
    new_state = _check_results(results, dtypes, "input")
    for i, (old, new) in enumerate(zip(state, new_state, strict=True)):
        check.same_shape({f"input[{i}]": old, f"result {i}": new})
    return new_state


def _check_results(results: list[ArrayLike], dtypes: Sequence[np.dtype], source: str) -> _Arrays:
    """Returns ``results`` as arrays of ``dtypes``, which the argument ``source`` set."""
    if len(results) != len(dtypes):
        raise ValueError(f"it returns {len(results)} arrays, but {source} has {len(dtypes)}.")
    return [
        check.array_of_dtype(f"result {i}", x, dtype, f"as in {source}")
        for i, (x, dtype) in enumerate(zip(results, dtypes, strict=True))
    ]


# Per-shard code, where an array's type includes its varying manual axes (vma)


def _cond_per_shard(
    predicate: jax.Array, if_true: _ListFunction, if_false: _ListFunction, operands: _Arrays
) -> _Arrays:
    if not varying_axes(predicate):
        out_avals = [jax.make_jaxpr(branch)(operands).out_avals for branch in (if_true, if_false)]
        branches = (_match_result_vma(branch, *out_avals) for branch in (if_true, if_false))
        return lax.cond(predicate, *branches, operands)

    # A collective in one branch, such as the sum in a replicated value's gradient, would wait for
    # ever on the devices that take the other. So every device runs both.
    def run(branch: _ListFunction, is_taken: jax.Array) -> _Arrays:
        return branch([jnp.where(is_taken, x, lax.stop_gradient(x)) for x in operands])

    pairs = list(zip(run(if_true, predicate), run(if_false, ~predicate), strict=True))
    for a, b in pairs:
        check.same_shape({"then_branch's result": a, "else_branch's": b})
    return [jnp.where(predicate, a, b) for a, b in pairs]


def _match_vma_to_fixed_point(
    cond_fun: Callable[[_Arrays], ArrayLike], body_fun: _ListFunction, state: _Arrays
) -> _Arrays:
    """Returns ``state``, typed as varying over every axis that later steps will add."""
    step = jax.make_jaxpr(lambda state: [cond_fun(state), *body_fun(state)])(state)
    predicate, *results = step.out_avals
    new_state = [
        match_vma([x], varying_axes(predicate, result))[0]
        for x, result in zip(state, results, strict=True)
    ]
    if list(map(varying_axes, new_state)) == list(map(varying_axes, state)):
        return state
    return _match_vma_to_fixed_point(cond_fun, body_fun, new_state)


def _match_result_vma(f: _ListFunction, *examples: PyTree) -> _ListFunction:
    """Wraps ``f`` so that its result ``i`` varies over the axes of item ``i`` of every example."""
    axes = [varying_axes(*items) for items in zip(*examples, strict=True)]
    return lambda inputs: [match_vma([y], a)[0] for y, a in zip(f(inputs), axes, strict=True)]

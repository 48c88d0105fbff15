"""Traces a reducer, and folds arrays with it in plain, differentiable JAX."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import reduce
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from flax_xla_ops._core.dtypes import is_low_precision, upcast
from flax_xla_ops._core.scalar_function import ScalarFunction
from flax_xla_ops._core.types import Aval, PyTree

Arrays: TypeAlias = list[jax.Array]

Reducer: TypeAlias = Callable[[PyTree, PyTree], PyTree]
"""Combines two scalars, or two pytrees of scalars, into one."""

_MAX_UNROLLED_STEPS = 16
_SAFE_AT_INFINITY = lax.add_p, lax.mul_p, lax.max_p, lax.min_p


def parse_operands(operands: PyTree, init_values: PyTree) -> tuple[PyTree, PyTree]:
    """Returns the operands and initial values as pytrees of arrays, checked against each other."""
    structure: PyTree = jax.tree.structure(operands)
    if structure != jax.tree.structure(init_values) or not structure.num_leaves:
        raise ValueError(
            f"The operands have structure {structure}, but the initial values have "
            f"{jax.tree.structure(init_values)}. Pass one scalar for each array."
        )
    operands = jax.tree.map(jnp.asarray, operands)
    shapes = [x.shape for x in jax.tree.leaves(operands)]
    if len(set(shapes)) > 1:
        raise ValueError(f"The operands have shapes {shapes}. Give them all one shape.")
    return operands, jax.tree.map(parse_init_value, operands, init_values)


def parse_init_value(operand: jax.Array, init_value: ArrayLike) -> jax.Array:
    """Returns ``init_value`` as an array, checked to be a scalar of the operand's dtype."""
    aval = jax.typeof(init_value)
    promoted = jnp.result_type(operand, init_value) if aval.weak_type else aval.dtype
    if aval.shape or promoted != operand.dtype:
        raise TypeError(
            f"init_value has type {aval.str_short()}. Pass a scalar of dtype {operand.dtype}."
        )
    return jnp.asarray(init_value, operand.dtype)


def trace_reducer(name: str, function: Reducer, operands: PyTree) -> ScalarFunction:
    """Traces the argument called ``name`` on scalars of the operands' dtypes, upcast if it can."""
    if any(is_low_precision(x.dtype) for x in jax.tree.leaves(operands)):
        scalars = jax.tree.map(lambda x: upcast(jnp.zeros_like(x, shape=())), operands)
        # A reducer that refuses float32 may still accept the low-precision dtype.
        with suppress(TypeError):
            return _trace_and_check(name, function, scalars, operands)
    return _trace_and_check(name, function, operands, operands)


def _trace_and_check(
    name: str, function: Reducer, examples: PyTree, operands: PyTree
) -> ScalarFunction:
    traced = ScalarFunction.trace(function, examples, examples)
    leaves, results = jax.tree.leaves(operands), traced.out_avals

    def is_valid(result: Aval, operand: jax.Array, argument: Aval) -> bool:
        promoted = jnp.result_type(result, operand) if result.weak_type else result.dtype
        return not result.shape and promoted in (operand.dtype, argument.dtype)

    if len(results) != len(leaves) or not all(map(is_valid, results, leaves, traced.in_avals)):
        raise TypeError(
            f"{name} returns {', '.join(result.str_short() for result in results) or 'nothing'}. "
            f"It must return {', '.join(f'{x.dtype}[]' for x in leaves)}."
        )
    return traced


def cast_to_arguments(reducer: ScalarFunction, arrays: Sequence[jax.Array]) -> Arrays:
    """Casts ``arrays`` to the dtypes and varying mesh axes that ``reducer`` was traced with."""
    pairs = zip(arrays, reducer.in_avals, strict=False)
    return reducer.match_vma([lax.convert_element_type(x, aval.dtype) for x, aval in pairs])


def apply_reducer(
    reducer: ScalarFunction, a: Arrays, b: Arrays, where: jax.Array | None = None
) -> Arrays:
    """Returns ``reducer(a, b)`` elementwise, with no derivative where ``where`` is false."""
    if (
        len(a) == 1
        and reducer.primitive not in _SAFE_AT_INFINITY
        and jnp.issubdtype(a[0].dtype, jnp.floating)
    ):
        # Two masked values, as in logaddexp(-inf, -inf), have a NaN derivative and need none.
        is_unmasked = (a[0] != b[0]) | jnp.isfinite(a[0])
        where = is_unmasked if where is None else where & is_unmasked
    return cast_to_arguments(reducer, reducer(*a, *b, where=where))


def merge(reducer: ScalarFunction, a: Arrays, b: Arrays) -> Arrays:
    """Merges two partial results elementwise.

    Each side may end with one extra array, a mask of its valid elements. Invalid elements are
    then skipped, and the result ends with a mask too.
    """
    if len(a) == len(reducer.out_avals):
        return apply_reducer(reducer, a, b)
    (*a, a_valid), (*b, b_valid) = a, b
    both_valid = a_valid & b_valid
    values = [
        jnp.where(both_valid, result, jnp.where(a_valid, x, y))
        for result, x, y in zip(apply_reducer(reducer, a, b, both_valid), a, b, strict=True)
    ]
    return reducer.match_vma([*values, a_valid | b_valid])


def safe_fill_value(x: jax.Array) -> jax.Array:
    """Returns a value for masked positions, at which a reducer is as smooth as on the data."""
    return lax.stop_gradient(x[(0,) * x.ndim]) if x.size != 0 else jnp.ones_like(x, shape=())


def fold_left(
    step: Callable[[Arrays, Arrays], Arrays],
    init: Arrays,
    read: Callable[[int | jax.Array], Arrays],
    count: int,
) -> Arrays:
    """Folds ``read(0)``, ..., ``read(count - 1)`` into ``init``. A short fold is unrolled."""
    if isinstance(count, int) and count <= _MAX_UNROLLED_STEPS:
        return reduce(step, map(read, range(count)), init)
    indices = jnp.arange(count, dtype="int32")
    return lax.scan(lambda carry, index: (step(carry, read(index)), None), init, indices)[0]

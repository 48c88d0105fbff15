"""Tracing a reducer, and folding arrays with it in plain, differentiable JAX."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from flax_xla_ops._core.dtypes import is_low_precision, upcast
from flax_xla_ops._core.scalar_function import ScalarFunction

Arrays: TypeAlias = list[jax.Array]

_MOST_UNROLLED = 16
_PLAIN = lax.add_p, lax.mul_p, lax.max_p, lax.min_p


def operands_and_starts(operands: Any, init_values: Any) -> tuple[Any, Any]:
    """Both as pytrees of arrays, checked against each other."""
    structure: Any = jax.tree.structure(operands)
    if structure != jax.tree.structure(init_values) or not structure.num_leaves:
        raise ValueError(
            f"The operands have structure {structure}, but the initial values have "
            f"{jax.tree.structure(init_values)}. Pass one scalar for each array."
        )
    operands = jax.tree.map(jnp.asarray, operands)
    shapes = [x.shape for x in jax.tree.leaves(operands)]
    if len(set(shapes)) > 1:
        raise ValueError(f"The operands have shapes {shapes}. Give them all one shape.")
    return operands, jax.tree.map(start_value, operands, init_values)


def start_value(operand: jax.Array, init_value: Any) -> jax.Array:
    kind = jax.typeof(init_value)
    promoted = jnp.result_type(operand, init_value) if kind.weak_type else kind.dtype
    if kind.shape or promoted != operand.dtype:
        raise TypeError(
            f"init_value has type {kind.str_short()}. Pass a scalar of dtype {operand.dtype}."
        )
    return jnp.asarray(init_value, operand.dtype)


def trace_reducer(name: str, function: Callable[..., Any], examples: Any) -> ScalarFunction:
    """Traces ``function(examples, examples)`` on scalars, in float32 where they are narrower."""
    if any(is_low_precision(x.dtype) for x in jax.tree.leaves(examples)):
        wide = jax.tree.map(lambda x: upcast(jnp.zeros_like(x, shape=())), examples)
        try:
            return _checked(name, ScalarFunction.trace(function, wide, wide), examples)
        except TypeError:  # it insists on the narrow type, or is wrong for that too
            pass
    return _checked(name, ScalarFunction.trace(function, examples, examples), examples)


def _checked(name: str, traced: ScalarFunction, examples: Any) -> ScalarFunction:
    leaves, results = jax.tree.leaves(examples), traced.result_types

    def fits(result: Any, x: jax.Array, argument: Any) -> bool:
        promoted = jnp.result_type(result, x) if result.weak_type else result.dtype
        return not result.shape and promoted in (x.dtype, argument.dtype)

    if len(results) != len(leaves) or not all(map(fits, results, leaves, traced.argument_types)):
        raise TypeError(
            f"{name} returns {', '.join(result.str_short() for result in results) or 'nothing'}. "
            f"It must return {', '.join(f'{x.dtype}[]' for x in leaves)}."
        )
    return traced


def as_arguments(reducer: ScalarFunction, arrays: Sequence[jax.Array]) -> Arrays:
    """``arrays``, in the types that ``reducer`` takes."""
    pairs = zip(arrays, reducer.argument_types, strict=False)
    return reducer.typed([lax.convert_element_type(x, kind.dtype) for x, kind in pairs])


def merged(reducer: ScalarFunction, a: Arrays, b: Arrays) -> Arrays:
    """Applies ``reducer`` elementwise. One more array on each side marks what counts."""
    if len(a) == len(reducer.result_types):
        return applied(reducer, a, b)
    (*a, a_counts), (*b, b_counts) = a, b
    both = a_counts & b_counts
    triples = zip(applied(reducer, a, b, both), a, b, strict=True)
    values = [jnp.where(both, result, jnp.where(a_counts, x, y)) for result, x, y in triples]
    return reducer.typed([*values, a_counts | b_counts])


def applied(reducer: ScalarFunction, a: Arrays, b: Arrays, live: jax.Array | None = None) -> Arrays:
    """``reducer(a, b)``, with no derivative outside ``live``."""
    if len(a) == 1 and reducer.primitive not in _PLAIN and jnp.issubdtype(a[0].dtype, jnp.floating):
        # Two masked values, such as logaddexp(-inf, -inf), have a NaN slope and need none.
        unmasked = (a[0] != b[0]) | jnp.isfinite(a[0])
        live = unmasked if live is None else live & unmasked
    return as_arguments(reducer, reducer(*a, *b, live=live))


def filler(x: jax.Array) -> jax.Array:
    """A value to put where nothing counts, at which a reducer is as smooth as on the data."""
    return lax.stop_gradient(x[(0,) * x.ndim]) if x.size != 0 else jnp.ones_like(x, shape=())


def left_fold(
    step: Callable[[Arrays, Arrays], Arrays],
    first: Arrays,
    read: Callable[[Any], Arrays],
    count: int,
) -> Arrays:
    """Folds ``read(0)`` up to ``read(count - 1)`` into ``first``."""
    if isinstance(count, int) and count <= _MOST_UNROLLED:
        for index in range(count):
            first = step(first, read(index))
        return first
    indices = jnp.arange(count, dtype="int32")
    return lax.scan(lambda carry, index: (step(carry, read(index)), None), first, indices)[0]

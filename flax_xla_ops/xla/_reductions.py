"""Reductions over whole dimensions."""

from collections.abc import Mapping, Sequence

import jax
from jax import lax
from jax.typing import ArrayLike

from flax_xla_ops import ops
from flax_xla_ops._core.arguments import parse_dims
from flax_xla_ops._core.pytrees import as_list
from flax_xla_ops._core.types import PyTree
from flax_xla_ops.xla._arguments import checks as check
from flax_xla_ops.xla._arguments.errors import prefix_errors
from flax_xla_ops.xla._arguments.functions import wrap_function
from flax_xla_ops.xla._arguments.types import BinaryFunction, StaticInts, VariadicFunction
from flax_xla_ops.xla._bounded import MaybeBounded, attach_sizes, detach_sizes
from flax_xla_ops.xla._decorators import xla_op


@xla_op
def xla_reduce(
    input: MaybeBounded,
    init_value: ArrayLike,
    dimensions_to_reduce: StaticInts,
    reducer: BinaryFunction,
    name: str | None = None,
) -> PyTree:
    """Reduces an array over some of its dimensions, as ``ops.reduce`` does.

    Args:
        input: An array, or a ``BoundedArray``, whose padding is skipped.
        init_value: A scalar with the dtype of ``input``. It is applied exactly once.
        dimensions_to_reduce: Distinct, non-negative dimensions, in any order. With none, ``input``
            is returned unchanged.
        reducer: An associative function of two scalars.
        name: An optional ``jax.named_scope`` for the op.

    Returns:
        An array without the reduced dimensions, or a ``BoundedArray`` if a dynamic one remains.

    Examples:
        >>> print(xla_reduce(jnp.array([[1, 5], [3, 2]]), 0, [1], jnp.maximum))
        [5 3]
    """
    return _reduce({"input": input}, {"init_value": init_value}, dimensions_to_reduce, reducer)[0]


@xla_op
def xla_variadic_reduce(
    input: Sequence[MaybeBounded],
    init_value: Sequence[ArrayLike],
    dimensions_to_reduce: StaticInts,
    reducer: VariadicFunction,
    name: str | None = None,
) -> list[PyTree]:
    """Reduces several arrays of one shape and dtype together.

    Args:
        input: A list of plain or bounded arrays. ``xla_variadic_reduce_v2`` lets their dtypes
            differ.
        init_value: One scalar for each array.
        dimensions_to_reduce: As in ``xla_reduce``.
        reducer: Takes the scalars ``(a0, a1, ..., b0, b1, ...)``, and returns one for each array.
        name: An optional ``jax.named_scope`` for the op.

    Returns:
        A list with one result for each array, as in ``xla_reduce``.

    Examples:
        >>> x = jnp.array([3, 1, 2])
        >>> sum_and_max = lambda a0, a1, b0, b1: (a0 + b0, jnp.maximum(a1, b1))
        >>> print(*xla_variadic_reduce([x, x], [0, 0], [0], sum_and_max))
        6 3
    """
    inputs = check.named_items("input", input)
    init_values = check.named_items("init_value", init_value)
    check.same_dtype({label: detach_sizes(x)[0] for label, x in inputs.items()})
    return _reduce(inputs, init_values, dimensions_to_reduce, reducer)


@xla_op
def xla_variadic_reduce_v2(
    inputs: Sequence[MaybeBounded],
    init_values: Sequence[ArrayLike],
    dimensions_to_reduce: StaticInts,
    reducer: VariadicFunction,
    name: str | None = None,
) -> list[PyTree]:
    """Reduces several arrays of one shape together. Their dtypes may differ.

    Args:
        inputs: A list of plain or bounded arrays.
        init_values: One scalar for each array, with that array's dtype.
        dimensions_to_reduce: As in ``xla_reduce``.
        reducer: Takes the scalars ``(a0, a1, ..., b0, b1, ...)``, and returns one for each array.
        name: An optional ``jax.named_scope`` for the op.

    Returns:
        A list with one result for each array, as in ``xla_reduce``.

    Examples:
        >>> argmax = lambda a, i, b, j: (jnp.maximum(a, b), jnp.where(a >= b, i, j))
        >>> values, indices = jnp.array([0.5, 2.5, 1.5]), jnp.arange(3)
        >>> print(*xla_variadic_reduce_v2([values, indices], [-jnp.inf, 0], [0], argmax))
        2.5 1
    """
    return _reduce(
        check.named_items("inputs", inputs),
        check.named_items("init_values", init_values),
        dimensions_to_reduce,
        reducer,
    )


def _reduce(
    inputs: Mapping[str, MaybeBounded],
    init_values: Mapping[str, ArrayLike],
    dimensions_to_reduce: StaticInts,
    reducer: VariadicFunction,
) -> list[PyTree]:
    """Reduces ``inputs`` together. The keys of both mappings are names for errors."""
    if len(inputs) != len(init_values):
        raise ValueError(
            f"There are {[*inputs]} but {[*init_values]}. Pass one initial value for each array."
        )
    arrays, init_scalars = {}, []
    dynamic_sizes: dict[int, jax.Array] = {}
    for (label, value), (init_label, init) in zip(inputs.items(), init_values.items(), strict=True):
        padded, sizes = detach_sizes(value)
        arrays[label], init = check.same_dtype({label: padded, init_label: init})
        init_scalars.append(check.scalar(init_label, init))
        dynamic_sizes |= sizes
    shape = check.same_shape(arrays)
    dims = check.constant("dimensions_to_reduce", dimensions_to_reduce, [None])
    dims = parse_dims("dimensions_to_reduce", dims, len(shape))
    combine = wrap_function("reducer", reducer, _call_reducer)

    mask = None
    for dim in dynamic_sizes.keys() & dims:
        is_valid = lax.broadcasted_iota("int32", shape, dim) < dynamic_sizes[dim]
        mask = is_valid if mask is None else mask & is_valid
    results = list(arrays.values())
    if dims:
        with prefix_errors("with this reducer"):
            results = ops.reduce(results, init_scalars, combine, dims, where=mask)
    kept = [dim for dim in range(len(shape)) if dim not in dims]
    kept_sizes = {new: dynamic_sizes[old] for new, old in enumerate(kept) if old in dynamic_sizes}
    return [attach_sizes(x, kept_sizes) for x in results]


def _call_reducer(
    reducer: VariadicFunction, a: list[jax.Array], b: list[jax.Array]
) -> list[ArrayLike]:
    return as_list(reducer(*a, *b))

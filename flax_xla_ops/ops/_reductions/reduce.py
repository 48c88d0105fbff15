"""``reduce``, as one of lax's reductions or as a tree of elementwise merges."""

import functools
import math
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.typing import ArrayLike

from flax_xla_ops._core.arguments import parse_dims, to_hashable
from flax_xla_ops._core.meshes import auto_partition
from flax_xla_ops._core.scalar_function import ScalarFunction
from flax_xla_ops._core.shapes import is_static
from flax_xla_ops._core.specs import inherit_spec
from flax_xla_ops._core.types import OutSharding, PyTree
from flax_xla_ops._lowering.portable.fusion import materialize
from flax_xla_ops.ops._reductions.reducers import (
    Arrays,
    Reducer,
    cast_to_arguments,
    fold_left,
    merge,
    parse_operands,
    safe_fill_value,
    trace_reducer,
)

_FAN_IN = 4
_LAX_REDUCTIONS: dict[Primitive | None, Callable[..., jax.Array]] = {
    lax.add_p: lax.reduce_sum,
    lax.mul_p: lax.reduce_prod,
    lax.max_p: lax.reduce_max,
    lax.min_p: lax.reduce_min,
    lax.and_p: lax.reduce_and,
    lax.or_p: lax.reduce_or,
    lax.xor_p: lax.reduce_xor,
}


def reduce(
    operands: PyTree,
    init_values: PyTree,
    computation: Reducer,
    dimensions: Sequence[int],
    out_sharding: OutSharding = None,
    *,
    where: ArrayLike | None = None,
) -> PyTree:
    """Computes ``lax.reduce``, with gradients for the initial values and the reducer's closure.

    ``init_values`` is applied exactly once, on the left. Elements keep their row-major
    order, so the reducer must be associative but need not be commutative. Low-precision
    floats are reduced in float32.

    Args:
        operands: An array, or a pytree of arrays of one shape.
        init_values: A scalar for each array. They may be traced.
        computation: Takes two such pytrees of scalars, and returns one. Values that it
            closes over get gradients.
        dimensions: The dimensions to reduce over.
        out_sharding: The result's sharding over Explicit mesh axes.
        where: A mask that broadcasts to the operands. Only its true positions are reduced.

    Returns:
        A pytree like ``operands``, without the reduced dimensions.

    Raises:
        ValueError: If the pytrees or the shapes disagree, or a dimension is out of range.
        TypeError: If an initial value or a result of ``computation`` is not a scalar of its
            operand's dtype.

    Examples:
        >>> total = lambda x: ops.reduce(x, -jnp.inf, jnp.logaddexp, (0,))
        >>> print(jax.grad(total)(jnp.zeros(2)))
        [0.5 0.5]
    """
    operands, init_values = parse_operands(operands, init_values)
    aval = jax.typeof(jax.tree.leaves(operands)[0])
    dims = tuple(sorted(parse_dims("dimensions", to_hashable(dimensions), aval.ndim)))
    kept_dims = [dim for dim in range(aval.ndim) if dim not in dims]

    def run(operands: PyTree, init_values: PyTree, where: ArrayLike | None) -> PyTree:
        reducer = trace_reducer("computation", computation, operands)
        results = _reduce(reducer, *map(jax.tree.leaves, (operands, init_values)), where, dims)
        return jax.tree.unflatten(jax.tree.structure(operands), results)

    spec = inherit_spec(aval, [aval.shape[dim] for dim in kept_dims], kept_dims)
    results = auto_partition(run, (operands, init_values, where), spec)
    return results if out_sharding is None else jax.reshard(results, out_sharding)


@partial(jax.jit, static_argnums=4)
def _reduce(
    reducer: ScalarFunction,
    operands: Arrays,
    init_values: Arrays,
    where: ArrayLike | None,
    dims: tuple[int, ...],
) -> Arrays:
    shape = operands[0].shape
    out_shape = tuple(size for dim, size in enumerate(shape) if dim not in dims)
    count = math.prod(shape[dim] for dim in dims)
    values = cast_to_arguments(reducer, operands)
    results = [jnp.broadcast_to(x, out_shape) for x in cast_to_arguments(reducer, init_values)]
    if where is not None:
        mask = jnp.broadcast_to(jnp.asarray(where, bool), shape)
        values = reducer.match_vma(
            [*(jnp.where(mask, x, safe_fill_value(x)) for x in values), mask]
        )
        results = reducer.match_vma([*results, jnp.ones(out_shape, bool)])

    if count != 0 and where is None and reducer.primitive in _LAX_REDUCTIONS:
        results = merge(reducer, results, [_LAX_REDUCTIONS[reducer.primitive](*values, dims)])
    else:
        axis = min(dims, default=0)  # Here, adjacent dimensions are flattened without a copy.
        flat_shape = (*out_shape[:axis], count, *out_shape[axis:])
        adjacent = range(axis, axis + len(dims))
        rows = [jnp.moveaxis(x, dims, adjacent).reshape(flat_shape) for x in values]
        results = _tree_reduce(reducer, results, rows, axis)
    return [y.astype(x.dtype) for x, y in zip(operands, results, strict=False)]


def _tree_reduce(reducer: ScalarFunction, init: Arrays, rows: Arrays, axis: int) -> Arrays:
    """Reduces ``axis`` into ``init`` as a tree, or sequentially if its size is symbolic."""
    while is_static(rows[0].shape[axis]) and rows[0].shape[axis] > _FAN_IN:
        rows = _reduce_one_level(reducer, rows, axis)

    def read_row(index: int | jax.Array) -> Arrays:
        return [lax.dynamic_index_in_dim(x, index, axis, keepdims=False) for x in rows]

    return fold_left(partial(merge, reducer), init, read_row, rows[0].shape[axis])


def _reduce_one_level(reducer: ScalarFunction, rows: Arrays, axis: int) -> Arrays:
    """Merges every ``_FAN_IN`` consecutive rows into one. Leftover rows stay at the end."""
    shape = rows[0].shape
    groups, leftover = divmod(shape[axis], _FAN_IN)
    sizes = groups * _FAN_IN, leftover
    heads, tails = zip(*(lax.split(x, sizes, axis) for x in rows), strict=True)
    grouped = (x.reshape(*shape[:axis], groups, _FAN_IN, *shape[axis + 1 :]) for x in heads)
    members = map(list, zip(*(jnp.unstack(x, axis=axis + 1) for x in grouped), strict=True))
    totals = map(materialize, functools.reduce(partial(merge, reducer), members))
    return [jnp.concatenate(pair, axis) for pair in zip(totals, tails, strict=True)]

"""``reduce``."""

import functools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from flax_xla_ops._core.arguments import parse_dims, to_hashable
from flax_xla_ops._core.meshes import auto_partition
from flax_xla_ops._core.scalar_function import ScalarFunction
from flax_xla_ops._core.shapes import is_static
from flax_xla_ops._core.specs import inherit_spec
from flax_xla_ops._lowering.portable.fusion import materialize
from flax_xla_ops.ops._reductions.reducers import (
    Arrays,
    as_arguments,
    filler,
    left_fold,
    merged,
    operands_and_starts,
    trace_reducer,
)

_RUN = 4
_NATIVE: dict[Any, Callable[..., jax.Array]] = {
    lax.add_p: lax.reduce_sum,
    lax.mul_p: lax.reduce_prod,
    lax.max_p: lax.reduce_max,
    lax.min_p: lax.reduce_min,
    lax.and_p: lax.reduce_and,
    lax.or_p: lax.reduce_or,
    lax.xor_p: lax.reduce_xor,
}


def reduce(
    operands: Any,
    init_values: Any,
    computation: Callable[[Any, Any], Any],
    dimensions: Sequence[int],
    out_sharding: Any = None,
    *,
    where: ArrayLike | None = None,
) -> Any:
    """``lax.reduce``, differentiable in the start values and in what the reducer closes over.

    ``init_values`` is applied exactly once, on the left. Elements keep their row-major
    order, so the reducer must be associative but need not be commutative. Narrow floats
    are reduced in float32.

    Args:
        operands: An array, or a pytree of arrays of one shape.
        init_values: A scalar for each. They may be traced.
        computation: Takes two such pytrees of scalars, and returns one.
        dimensions: What to reduce over.
        out_sharding: As in lax.
        where: Broadcasts to the operands. Only true positions are reduced.

    Examples:
        >>> total = lambda x: ops.reduce(x, -jnp.inf, jnp.logaddexp, (0,))
        >>> print(jax.grad(total)(jnp.zeros(2)))
        [0.5 0.5]
    """
    operands, init_values = operands_and_starts(operands, init_values)
    kind = jax.typeof(jax.tree.leaves(operands)[0])
    dims = tuple(sorted(parse_dims("dimensions", to_hashable(dimensions), kind.ndim)))
    kept = [dim for dim in range(kind.ndim) if dim not in dims]

    def run(operands: Any, init_values: Any, where: Any) -> Any:
        reducer = trace_reducer("computation", computation, operands)
        results = _reduce(reducer, *map(jax.tree.leaves, (operands, init_values)), where, dims)
        return jax.tree.unflatten(jax.tree.structure(operands), results)

    spec = inherit_spec(kind, [kind.shape[dim] for dim in kept], kept)
    results = auto_partition(run, (operands, init_values, where), spec)
    return results if out_sharding is None else jax.reshard(results, out_sharding)


@partial(jax.jit, static_argnums=4)
def _reduce(
    reducer: ScalarFunction, operands: Arrays, starts: Arrays, where: Any, dims: tuple[int, ...]
) -> Arrays:
    shape = operands[0].shape
    kept = tuple(size for dim, size in enumerate(shape) if dim not in dims)
    count = math.prod(shape[dim] for dim in dims)
    values = as_arguments(reducer, operands)
    results = [jnp.broadcast_to(x, kept) for x in as_arguments(reducer, starts)]
    if where is not None:
        where = jnp.broadcast_to(jnp.asarray(where, bool), shape)
        values = reducer.typed([*(jnp.where(where, x, filler(x)) for x in values), where])
        results = reducer.typed([*results, jnp.ones(kept, bool)])

    if count != 0 and where is None and reducer.primitive in _NATIVE:
        results = merged(reducer, results, [_NATIVE[reducer.primitive](*values, dims)])
    else:
        axis = min(dims, default=0)  # where neighbouring dimensions merge with no copy
        places, merged_shape = range(axis, axis + len(dims)), (*kept[:axis], count, *kept[axis:])
        rows = [jnp.moveaxis(x, dims, places).reshape(merged_shape) for x in values]
        while is_static(count) and rows[0].shape[axis] > _RUN:
            rows = _runs_merged(reducer, rows, axis)

        def read(index: Any) -> Arrays:
            return [lax.dynamic_index_in_dim(x, index, axis, keepdims=False) for x in rows]

        results = left_fold(partial(merged, reducer), results, read, rows[0].shape[axis])
    return [y.astype(x.dtype) for x, y in zip(operands, results, strict=False)]


def _runs_merged(reducer: ScalarFunction, rows: Arrays, axis: int) -> Arrays:
    """Merges each run of ``_RUN`` rows into one, all runs at once. Leftover rows follow."""
    shape = rows[0].shape
    runs, leftover = divmod(shape[axis], _RUN)
    heads, tails = zip(*(lax.split(x, (runs * _RUN, leftover), axis) for x in rows), strict=True)
    by_run = (x.reshape(*shape[:axis], runs, _RUN, *shape[axis + 1 :]) for x in heads)
    members = map(list, zip(*(jnp.unstack(x, axis=axis + 1) for x in by_run), strict=True))
    totals = map(materialize, functools.reduce(partial(merged, reducer), members))
    return [jnp.concatenate(pair, axis) for pair in zip(totals, tails, strict=True)]

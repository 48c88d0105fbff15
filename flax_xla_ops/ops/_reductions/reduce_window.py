"""``reduce_window``, as a pool or as a fold over the window's taps."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.typing import ArrayLike

from flax_xla_ops._core.arguments import Padding
from flax_xla_ops._core.dtypes import extreme_identity
from flax_xla_ops._core.meshes import auto_partition
from flax_xla_ops._core.scalar_function import ScalarFunction
from flax_xla_ops._core.specs import inherit_spec
from flax_xla_ops._core.types import PyTree
from flax_xla_ops._core.windows import WindowDims, sliding_dims
from flax_xla_ops.ops._pool.pool import (
    canonicalize_pool_dims,
    reduce_window_extreme,
    reduce_window_sum,
)
from flax_xla_ops.ops._reductions.reducers import (
    Arrays,
    Reducer,
    cast_to_arguments,
    merge,
    parse_operands,
    safe_fill_value,
    trace_reducer,
)
from flax_xla_ops.ops._reductions.sliding_window import (
    fold_taps,
    has_padding,
    output_shape,
    parse_window_dims,
)


def reduce_window(
    operand: PyTree,
    init_value: PyTree,
    computation: Reducer,
    window_dimensions: Sequence[int],
    window_strides: Sequence[int] | None = None,
    padding: Padding = "VALID",
    base_dilation: Sequence[int] | None = None,
    window_dilation: Sequence[int] | None = None,
) -> PyTree:
    """Computes ``lax.reduce_window``, with gradients for any reducer, dilation and initial value.

    Each window is folded from ``init_value`` in row-major order, skipping padding and the gaps
    that ``base_dilation`` leaves. Low-precision floats are reduced in float32. Sums, maxima and
    minima run as the tuned pools do, and the gradient of a maximum goes to the first of equal
    values.

    Args:
        operand: An array, or a pytree of arrays of one shape.
        init_value: A scalar for each array. They may be traced.
        computation: Takes two such pytrees of scalars, and returns one. Values that it
            closes over get gradients.
        window_dimensions: The window's size along every dimension.
        window_strides: The steps between windows.
        padding: ``"VALID"``, ``"SAME"``, ``"SAME_LOWER"`` or ``(low, high)`` pairs.
        base_dilation: The spacing of the operand's elements.
        window_dilation: The spacing of the window's elements.

    Returns:
        A pytree like ``operand``, with one element for each window.

    Raises:
        ValueError: If the pytrees or the shapes disagree, or the window is malformed.
        TypeError: If an initial value or a result of ``computation`` is not a scalar of its
            operand's dtype.

    Examples:
        >>> products = lambda x: ops.reduce_window(x, 1.0, jax.lax.mul, (2,)).sum()
        >>> print(jax.grad(products)(jnp.array([1.0, 3.0, 2.0, 4.0])))
        [3. 3. 7. 2.]
    """
    operand, init_value = parse_operands(operand, init_value)
    aval = jax.typeof(jax.tree.leaves(operand)[0])
    window_dims = parse_window_dims(
        aval.shape, window_dimensions, window_strides, padding, base_dilation, window_dilation
    )

    def run(operand: PyTree, init_value: PyTree) -> PyTree:
        reducer = trace_reducer("computation", computation, operand)
        results = _reduce_window(reducer, *map(jax.tree.leaves, (operand, init_value)), window_dims)
        return jax.tree.unflatten(jax.tree.structure(operand), results)

    spec = inherit_spec(aval, output_shape(window_dims))
    return auto_partition(run, (operand, init_value), spec)


@partial(jax.jit, static_argnums=3)
def _reduce_window(
    reducer: ScalarFunction, operands: Arrays, init_values: Arrays, window_dims: WindowDims
) -> Arrays:
    shape = output_shape(window_dims)
    values = cast_to_arguments(reducer, operands)
    results = [jnp.broadcast_to(x, shape) for x in cast_to_arguments(reducer, init_values)]
    if 0 in shape or 0 in values[0].shape:
        pass  # There is nothing to reduce.
    elif _is_pool(reducer, values[0]):
        results = merge(reducer, results, [_run_as_pool(values[0], reducer.primitive, window_dims)])
    else:
        fills: list[ArrayLike] = list(map(safe_fill_value, values))
        if has_padding(window_dims):
            values, fills = [*values, jnp.ones(values[0].shape, bool)], [*fills, False]
            results = reducer.match_vma([*results, jnp.ones(shape, bool)])
        results = fold_taps(partial(merge, reducer), results, values, fills, window_dims)
    return [y.astype(x.dtype) for x, y in zip(operands, results, strict=False)]


def _is_pool(reducer: ScalarFunction, x: jax.Array) -> bool:
    if reducer.primitive is lax.add_p:
        return True
    return reducer.primitive in (lax.max_p, lax.min_p) and not jnp.iscomplexobj(x)


def _run_as_pool(x: jax.Array, primitive: Primitive | None, window_dims: WindowDims) -> jax.Array:
    """Runs a sum, maximum or minimum as a pool over ``[*batch, *spatial, features]``."""
    is_sum, is_max = primitive is lax.add_p, primitive is lax.max_p
    identity = x.dtype.type(0) if is_sum else extreme_identity(x.dtype, is_max)
    if any(dim.input_dilation > 1 for dim in window_dims):  # Pools have no input dilation.
        x = lax.pad(x, identity, [(0, 0, dim.input_dilation - 1) for dim in window_dims])
        window_dims = tuple(
            replace(dim, size=size, input_dilation=1)
            for dim, size in zip(window_dims, x.shape, strict=True)
        )
    sliding = sliding_dims(window_dims)
    if not sliding:
        return x
    start, end = sliding[0], sliding[-1] + 1
    spatial = canonicalize_pool_dims(window_dims[start:end])
    x = lax.collapse(x, end) if end < x.ndim else x[..., None]
    y = reduce_window_sum(x, spatial) if is_sum else reduce_window_extreme(x, spatial, is_max)
    return y.reshape(output_shape(window_dims))

"""``reduce_window``."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from flax_xla_ops._core.arguments import Padding
from flax_xla_ops._core.dtypes import extreme_identity
from flax_xla_ops._core.meshes import auto_partition
from flax_xla_ops._core.scalar_function import ScalarFunction
from flax_xla_ops._core.specs import inherit_spec
from flax_xla_ops._core.windows import WindowDims, sliding_dims
from flax_xla_ops.ops._pool.pool import (
    canonicalize_pool_dims,
    reduce_window_extreme,
    reduce_window_sum,
)
from flax_xla_ops.ops._reductions import sliding_window
from flax_xla_ops.ops._reductions.reducers import (
    Arrays,
    as_arguments,
    filler,
    merged,
    operands_and_starts,
    trace_reducer,
)


def reduce_window(
    operand: Any,
    init_value: Any,
    computation: Callable[[Any, Any], Any],
    window_dimensions: Sequence[int],
    window_strides: Sequence[int] | None = None,
    padding: Padding = "VALID",
    base_dilation: Sequence[int] | None = None,
    window_dilation: Sequence[int] | None = None,
) -> Any:
    """``lax.reduce_window``, with gradients for any reducer, dilation and start value.

    Each window is folded from ``init_value`` in row-major order, skipping padding and
    holes. Narrow floats are reduced in float32. Sums, maxima and minima run as the tuned
    pools do, and the gradient of a maximum goes to the first of equal values.

    Args:
        operand: An array, or a pytree of arrays of one shape.
        init_value: A scalar for each. They may be traced.
        computation: Takes two such pytrees of scalars, and returns one. Values that it
            closes over get gradients.
        window_dimensions: The window's size along every dimension.
        window_strides: The steps between windows.
        padding: ``"VALID"``, ``"SAME"``, ``"SAME_LOWER"`` or ``(low, high)`` pairs.
        base_dilation: The spacing of the operand's elements.
        window_dilation: The spacing of the window's elements.

    Examples:
        >>> products = lambda x: ops.reduce_window(x, 1.0, jax.lax.mul, (2,)).sum()
        >>> print(jax.grad(products)(jnp.array([1.0, 3.0, 2.0, 4.0])))
        [3. 3. 7. 2.]
    """
    operand, init_value = operands_and_starts(operand, init_value)
    kind = jax.typeof(jax.tree.leaves(operand)[0])
    window_dims = sliding_window.window_axes(
        kind.shape, window_dimensions, window_strides, padding, base_dilation, window_dilation
    )

    def run(operand: Any, init_value: Any) -> Any:
        reducer = trace_reducer("computation", computation, operand)
        results = _reduce_window(reducer, *map(jax.tree.leaves, (operand, init_value)), window_dims)
        return jax.tree.unflatten(jax.tree.structure(operand), results)

    return auto_partition(
        run, (operand, init_value), inherit_spec(kind, sliding_window.output_shape(window_dims))
    )


@partial(jax.jit, static_argnums=3)
def _reduce_window(
    reducer: ScalarFunction, operands: Arrays, starts: Arrays, window_dims: WindowDims
) -> Arrays:
    shape = sliding_window.output_shape(window_dims)
    values = as_arguments(reducer, operands)
    results = [jnp.broadcast_to(x, shape) for x in as_arguments(reducer, starts)]
    if 0 in shape or 0 in values[0].shape:
        pass
    elif _is_pool(reducer, values[0]):
        results = merged(reducer, results, [_pooled(values[0], reducer.primitive, window_dims)])
    else:
        fills: list[Any] = list(map(filler, values))
        if sliding_window.reads_padding(window_dims):
            values, fills = [*values, jnp.ones(values[0].shape, bool)], [*fills, False]
            results = reducer.typed([*results, jnp.ones(shape, bool)])
        results = sliding_window.fold_taps(
            partial(merged, reducer), results, values, fills, window_dims
        )
    return [y.astype(x.dtype) for x, y in zip(operands, results, strict=False)]


def _is_pool(reducer: ScalarFunction, x: jax.Array) -> bool:
    if reducer.primitive is lax.add_p:
        return True
    return reducer.primitive in (lax.max_p, lax.min_p) and not jnp.iscomplexobj(x)


def _pooled(x: jax.Array, primitive: Any, window_dims: WindowDims) -> jax.Array:
    """Runs it as a pool: ``[*batch, *spatial, features]``, with no holes."""
    largest = primitive is lax.max_p
    fill = x.dtype.type(0) if primitive is lax.add_p else extreme_identity(x.dtype, largest)
    if any(window_dim.input_dilation > 1 for window_dim in window_dims):
        x = lax.pad(x, fill, [(0, 0, window_dim.input_dilation - 1) for window_dim in window_dims])
        window_dims = tuple(
            replace(a, size=n, input_dilation=1) for a, n in zip(window_dims, x.shape, strict=True)
        )
    slides = sliding_dims(window_dims)
    if not slides:
        return x
    first, end = slides[0], slides[-1] + 1
    spatial = canonicalize_pool_dims(window_dims[first:end])
    x = lax.collapse(x, end) if end < x.ndim else x[..., None]
    y = (
        reduce_window_sum(x, spatial)
        if primitive is lax.add_p
        else reduce_window_extreme(x, spatial, largest)
    )
    return y.reshape(sliding_window.output_shape(window_dims))

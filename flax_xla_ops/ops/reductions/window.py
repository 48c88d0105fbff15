"""``reduce_window``."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from flax_xla_ops._core.arguments import Padding
from flax_xla_ops._core.mesh import inherited_spec, partitioned
from flax_xla_ops._core.scalars import ScalarFunction
from flax_xla_ops.ops.pool.functions import pooling_axes, window_extremes, window_sums
from flax_xla_ops.ops.pool.kernels import identity
from flax_xla_ops.ops.reductions import sliding
from flax_xla_ops.ops.reductions.reducers import (
    Arrays,
    as_arguments,
    filler,
    merged,
    operands_and_starts,
    trace_reducer,
)
from flax_xla_ops.ops.windows.axis import Axes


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
    axes = sliding.window_axes(
        kind.shape, window_dimensions, window_strides, padding, base_dilation, window_dilation
    )

    def run(operand: Any, init_value: Any) -> Any:
        reducer = trace_reducer("computation", computation, operand)
        results = _reduce_window(reducer, *map(jax.tree.leaves, (operand, init_value)), axes)
        return jax.tree.unflatten(jax.tree.structure(operand), results)

    return partitioned(run, (operand, init_value), inherited_spec(kind, sliding.output_shape(axes)))


@partial(jax.jit, static_argnums=3)
def _reduce_window(reducer: ScalarFunction, operands: Arrays, starts: Arrays, axes: Axes) -> Arrays:
    shape = sliding.output_shape(axes)
    values = as_arguments(reducer, operands)
    results = [jnp.broadcast_to(x, shape) for x in as_arguments(reducer, starts)]
    if 0 in shape or 0 in values[0].shape:
        pass
    elif _is_pool(reducer, values[0]):
        results = merged(reducer, results, [_pooled(values[0], reducer.primitive, axes)])
    else:
        fills: list[Any] = list(map(filler, values))
        if sliding.reads_padding(axes):
            values, fills = [*values, jnp.ones(values[0].shape, bool)], [*fills, False]
            results = reducer.typed([*results, jnp.ones(shape, bool)])
        results = sliding.fold_taps(partial(merged, reducer), results, values, fills, axes)
    return [y.astype(x.dtype) for x, y in zip(operands, results, strict=False)]


def _is_pool(reducer: ScalarFunction, x: jax.Array) -> bool:
    if reducer.primitive is lax.add_p:
        return True
    return reducer.primitive in (lax.max_p, lax.min_p) and not jnp.iscomplexobj(x)


def _pooled(x: jax.Array, primitive: Any, axes: Axes) -> jax.Array:
    """Runs it as a pool: ``[*batch, *spatial, features]``, with no holes."""
    largest = primitive is lax.max_p
    fill = x.dtype.type(0) if primitive is lax.add_p else identity(x.dtype, largest)
    if any(axis.input_dilation > 1 for axis in axes):
        x = lax.pad(x, fill, [(0, 0, axis.input_dilation - 1) for axis in axes])
        axes = tuple(
            replace(a, size=n, input_dilation=1) for a, n in zip(axes, x.shape, strict=True)
        )
    slides = sliding.sliding_dims(axes)
    if not slides:
        return x
    first, end = slides[0], slides[-1] + 1
    spatial = pooling_axes(axes[first:end])
    x = lax.collapse(x, end) if end < x.ndim else x[..., None]
    y = window_sums(x, spatial) if primitive is lax.add_p else window_extremes(x, spatial, largest)
    return y.reshape(sliding.output_shape(axes))

"""``select_and_scatter``, which generalises the gradient of a max pool."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from flax_xla_ops._core.arguments import Padding
from flax_xla_ops._core.meshes import auto_partition
from flax_xla_ops._core.scalar_function import ScalarFunction
from flax_xla_ops._core.windows import WindowDims, sliding_dims
from flax_xla_ops.ops._reductions.reducers import Arrays, Reducer, parse_init_value, trace_reducer
from flax_xla_ops.ops._reductions.scatter import scatter_traced
from flax_xla_ops.ops._reductions.sliding_window import fold_taps, output_shape, parse_window_dims

_NO_INDEX = -1
_ELEMENTWISE = lax.ScatterDimensionNumbers((), (0,), (0,))


def select_and_scatter(
    operand: ArrayLike,
    select: Callable[[jax.Array, jax.Array], ArrayLike],
    window_dimensions: Sequence[int],
    window_strides: Sequence[int] | None,
    padding: Padding,
    source: ArrayLike,
    init_value: ArrayLike,
    scatter: Reducer,
) -> jax.Array:
    """Selects one element in each window of ``operand``, and scatters a value of ``source`` there.

    ``source``, ``init_value`` and values that ``scatter`` closes over get gradients. The
    gradient with respect to ``operand`` is zero.

    Args:
        operand: The array whose elements are compared.
        select: Each window is scanned in row-major order, skipping padding. The element
            selected so far stays selected while ``select(selected, next)`` is true.
        window_dimensions: As in ``reduce_window``.
        window_strides: As in ``reduce_window``.
        padding: As in ``reduce_window``.
        source: One value for each window.
        init_value: The scalar that every element of the result starts as.
        scatter: A selected element becomes ``scatter(current, source[window])``.

    Returns:
        An array with the shape of ``operand`` and the dtype of ``source``.

    Raises:
        ValueError: If ``source`` does not have one value for each window.
        TypeError: If ``select`` does not return a boolean scalar, or ``init_value`` or the
            result of ``scatter`` is not a scalar of ``source``'s dtype.

    Examples:
        >>> x, source = jnp.array([1, 3, 4, 2]), jnp.array([10, 20])
        >>> print(ops.select_and_scatter(x, jax.lax.ge, (2,), (2,), 0, source, 0, jnp.add))
        [ 0 10 20  0]
    """
    operand, source = jnp.asarray(operand), jnp.asarray(source)
    window_dims = parse_window_dims(operand.shape, window_dimensions, window_strides, padding)
    if source.shape != output_shape(window_dims):
        raise ValueError(
            f"source has shape {source.shape}, but an operand of shape {operand.shape} has "
            f"{output_shape(window_dims)} windows. Pass one value for each."
        )

    def run(operand: jax.Array, source: jax.Array, init_value: jax.Array) -> jax.Array:
        predicate = ScalarFunction.trace_predicate("select", select, operand, operand)
        combine = trace_reducer("scatter", scatter, source)
        return _select_and_scatter(predicate, combine, operand, source, init_value, window_dims)

    operands = operand, source, parse_init_value(source, init_value)
    return auto_partition(run, operands, jax.typeof(operand).sharding.spec)


@partial(jax.jit, static_argnums=5)
def _select_and_scatter(
    select: ScalarFunction,
    combine: ScalarFunction,
    operand: jax.Array,
    source: jax.Array,
    init_value: jax.Array,
    window_dims: WindowDims,
) -> jax.Array:
    if source.size == 0 or operand.size == 0:
        return jnp.broadcast_to(init_value, operand.shape)
    sliding = sliding_dims(window_dims)
    spatial = tuple(window_dims[dim] for dim in sliding)

    def run_one_example(operand: jax.Array, source: jax.Array) -> jax.Array:
        indices = _select_indices(*lax.stop_gradient((select, operand)), spatial)
        flat = jnp.broadcast_to(init_value, operand.size)
        flat = scatter_traced(combine, flat, indices.reshape(-1, 1), source.ravel(), _ELEMENTWISE)
        return flat.reshape(operand.shape)

    # Map over the dimensions that no window crosses. If flattened, they could not stay sharded.
    run = run_one_example
    for dim in range(operand.ndim):
        if dim not in sliding:
            run = jax.vmap(run, dim, dim)
    return run(operand, source)


def _select_indices(
    select: ScalarFunction, operand: jax.Array, window_dims: WindowDims
) -> jax.Array:
    """Returns the element that each window selects, as an index into the flattened operand."""

    def step(best: Arrays, candidate: Arrays) -> Arrays:
        (best_value, best_index), (value, index) = best, candidate
        keep = (index == _NO_INDEX) | (best_index != _NO_INDEX) & select(best_value, value)[0]
        return select.match_vma(
            [jnp.where(keep, a, b) for a, b in zip(best, candidate, strict=True)]
        )

    indices = jnp.arange(operand.size).reshape(operand.shape)
    shape = output_shape(window_dims)
    init = select.match_vma(
        [jnp.zeros(shape, operand.dtype), jnp.full(shape, _NO_INDEX, indices.dtype)]
    )
    _, selected = fold_taps(step, init, [operand, indices], [0, _NO_INDEX], window_dims)
    return selected

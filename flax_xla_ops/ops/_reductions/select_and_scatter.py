"""``select_and_scatter``."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from flax_xla_ops._core.arguments import Padding
from flax_xla_ops._core.meshes import auto_partition
from flax_xla_ops._core.scalar_function import ScalarFunction
from flax_xla_ops._core.windows import WindowDims, sliding_dims
from flax_xla_ops.ops._reductions import sliding_window
from flax_xla_ops.ops._reductions.reducers import Arrays, start_value, trace_reducer
from flax_xla_ops.ops._reductions.scatter import scatter_by

_NOWHERE = -1
_ELEMENTS = lax.ScatterDimensionNumbers((), (0,), (0,))


def select_and_scatter(
    operand: ArrayLike,
    select: Callable[[Any, Any], Any],
    window_dimensions: Sequence[int],
    window_strides: Sequence[int] | None,
    padding: Padding,
    source: ArrayLike,
    init_value: ArrayLike,
    scatter: Callable[[Any, Any], Any],
) -> jax.Array:
    """Picks one element of each window of ``operand``, and sends a value of ``source`` there.

    It is differentiable in ``source``, ``init_value`` and what ``scatter`` closes over.
    The derivative by ``operand`` is zero.

    Args:
        operand: What is compared. The result has its shape.
        select: Each window is scanned in row-major order, skipping padding. The element
            held so far stays while ``select(held, next)`` is true.
        window_dimensions: As in ``reduce_window``.
        window_strides: As in ``reduce_window``.
        padding: As in ``reduce_window``.
        source: One value for each window.
        init_value: What every element of the result starts as.
        scatter: A picked element becomes ``scatter(current, source[window])``.

    Examples:
        >>> x, source = jnp.array([1, 3, 4, 2]), jnp.array([10, 20])
        >>> print(ops.select_and_scatter(x, jax.lax.ge, (2,), (2,), 0, source, 0, jnp.add))
        [ 0 10 20  0]
    """
    operand, source = jnp.asarray(operand), jnp.asarray(source)
    window_dims = sliding_window.window_axes(
        operand.shape, window_dimensions, window_strides, padding, 1, 1
    )
    if source.shape != sliding_window.output_shape(window_dims):
        raise ValueError(
            f"source has shape {source.shape}, but an operand of shape {operand.shape} has "
            f"{sliding_window.output_shape(window_dims)} windows. Pass one value for each."
        )

    def run(operand: jax.Array, source: jax.Array, start: jax.Array) -> jax.Array:
        holds = ScalarFunction.trace_predicate("select", select, operand, operand)
        combine = trace_reducer("scatter", scatter, source)
        return _select_and_scatter(holds, combine, operand, source, start, window_dims)

    operands = operand, source, start_value(source, init_value)
    return auto_partition(run, operands, jax.typeof(operand).sharding.spec)


@partial(jax.jit, static_argnums=5)
def _select_and_scatter(
    holds: ScalarFunction,
    combine: ScalarFunction,
    operand: jax.Array,
    source: jax.Array,
    start: jax.Array,
    window_dims: WindowDims,
) -> jax.Array:
    slides = sliding_dims(window_dims)
    within = tuple(window_dims[dim] for dim in slides)

    def one_example(operand: jax.Array, source: jax.Array) -> jax.Array:
        picked = _picked(*lax.stop_gradient((holds, operand)), within)
        flat = jnp.broadcast_to(start, operand.size)
        flat = scatter_by(combine, flat, picked.reshape(-1, 1), source.ravel(), _ELEMENTS)
        return flat.reshape(operand.shape)

    if source.size == 0 or operand.size == 0:
        return jnp.broadcast_to(start, operand.shape)
    # Flattened with the rest, the dimensions that no window crosses could not stay split.
    run = one_example
    for dim in range(operand.ndim):
        run = run if dim in slides else jax.vmap(run, dim, dim)
    return run(operand, source)


def _picked(holds: ScalarFunction, operand: jax.Array, window_dims: WindowDims) -> jax.Array:
    """Each window's pick, as an index into the flattened operand."""

    def step(leader: Arrays, rival: Arrays) -> Arrays:
        stays = (rival[1] == _NOWHERE) | (leader[1] != _NOWHERE) & holds(leader[0], rival[0])[0]
        return holds.typed([jnp.where(stays, a, b) for a, b in zip(leader, rival, strict=True)])

    places = jnp.arange(operand.size).reshape(operand.shape)
    shape = sliding_window.output_shape(window_dims)
    nobody = holds.typed([jnp.zeros(shape, operand.dtype), jnp.full(shape, _NOWHERE, places.dtype)])
    return sliding_window.fold_taps(step, nobody, [operand, places], [0, _NOWHERE], window_dims)[1]

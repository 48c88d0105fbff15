"""Gather and scatter."""

import jax
from jax import lax
from jax.typing import ArrayLike

from flax_xla_ops import ops
from flax_xla_ops.ops._gather import clamped_gather
from flax_xla_ops.xla._arguments import checks as check
from flax_xla_ops.xla._arguments.dimension_numbers import parse_indexing_numbers
from flax_xla_ops.xla._arguments.errors import describe_in_errors
from flax_xla_ops.xla._arguments.functions import wrap_function
from flax_xla_ops.xla._arguments.types import BinaryFunction, Indices, Proto, StaticInts
from flax_xla_ops.xla._decorators import xla_op


@xla_op
def xla_gather(
    operand: ArrayLike,
    start_indices: Indices,
    slice_sizes: StaticInts,
    dimension_numbers: Proto | lax.GatherDimensionNumbers,
    indices_are_sorted: bool,
    name: str | None = None,
) -> jax.Array:
    """Gathers slices of an array, as ``lax.gather`` does with ``mode="clip"``.

    Args:
        operand: The array to read.
        start_indices: The index vector at which each slice starts, clamped so that the slice fits.
        slice_sizes: The slices' size along each dimension of ``operand``.
        dimension_numbers: A ``GatherDimensionNumbers`` proto, its bytes, or lax's form. In a proto,
            ``index_vector_dim`` may be any dimension, or the rank for an implicit last one.
        indices_are_sorted: A promise that the indices are sorted.
        name: An optional ``jax.named_scope`` for the op.

    Returns:
        The slices, arranged as ``dimension_numbers`` says.

    Examples:
        >>> numbers = jax.lax.GatherDimensionNumbers((), (0,), (0,))
        >>> print(xla_gather(jnp.array([10, 20, 30]), [[1], [0], [7]], [1], numbers, False))
        [20 10 30]
    """
    x, indices = check.array("operand", operand), check.indices("start_indices", start_indices)
    sizes = check.constant("slice_sizes", slice_sizes, [x.ndim], minimum=0)
    numbers, starts = parse_indexing_numbers(
        dimension_numbers, lax.GatherDimensionNumbers, "start_indices", indices
    )
    is_sorted = check.flag("indices_are_sorted", indices_are_sorted)
    with describe_in_errors(
        operand=x, start_indices=indices, slice_sizes=sizes, dimension_numbers=numbers
    ):
        return clamped_gather(x, starts, numbers, sizes, is_sorted)


@xla_op
def xla_scatter(
    operand: ArrayLike,
    scatter_indices: Indices,
    updates: ArrayLike,
    update_computation: BinaryFunction,
    dimension_numbers: Proto | lax.ScatterDimensionNumbers,
    indices_are_sorted: bool,
    name: str | None = None,
) -> jax.Array:
    """Combines updates into windows of an array by any function, as ``ops.scatter`` does.

    Args:
        operand: The array to update.
        scatter_indices: The index vector at which each window starts. A window that is not wholly
            inside ``operand`` is dropped, and negative indices do not wrap.
        updates: The values for each window, with the dtype of ``operand``.
        update_computation: Each updated element becomes ``update_computation(current, update)``.
        dimension_numbers: A ``ScatterDimensionNumbers`` proto, its bytes, or lax's form.
            ``index_vector_dim`` is as in ``xla_gather``.
        indices_are_sorted: A promise that the indices are sorted.
        name: An optional ``jax.named_scope`` for the op.

    Returns:
        An updated copy of ``operand``.

    Examples:
        >>> numbers = jax.lax.ScatterDimensionNumbers((), (0,), (0,))
        >>> x, updates = jnp.array([10, 20]), jnp.array([1, 2, 4])
        >>> print(xla_scatter(x, [[0], [0], [7]], updates, jnp.add, numbers, False))
        [13 20]
    """
    x, updates = check.same_dtype({"operand": operand, "updates": updates})
    indices = check.indices("scatter_indices", scatter_indices)
    numbers, starts = parse_indexing_numbers(
        dimension_numbers, lax.ScatterDimensionNumbers, "scatter_indices", indices
    )
    combine = wrap_function("update_computation", update_computation)
    is_sorted = check.flag("indices_are_sorted", indices_are_sorted)
    with describe_in_errors(
        operand=x, scatter_indices=indices, updates=updates, dimension_numbers=numbers
    ):
        return ops.scatter(x, starts, updates, combine, numbers, indices_are_sorted=is_sorted)

"""``scatter``, which combines updates with any function, and ``scatter_mul``."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.lax import GatherScatterMode, ScatterDimensionNumbers
from jax.typing import ArrayLike

from flax_xla_ops._core import compat
from flax_xla_ops._core.arguments import to_hashable
from flax_xla_ops._core.meshes import auto_partition
from flax_xla_ops._core.scalar_function import ScalarFunction
from flax_xla_ops._core.shapes import is_static
from flax_xla_ops._core.types import OutSharding
from flax_xla_ops._lowering.portable.fusion import fusion_barrier
from flax_xla_ops.ops._reductions.reducers import (
    Reducer,
    apply_reducer,
    cast_to_arguments,
    trace_reducer,
)
from flax_xla_ops.ops._sorting.sort import sort_key_val


def scatter(
    operand: ArrayLike,
    scatter_indices: ArrayLike,
    updates: ArrayLike,
    update_computation: Reducer,
    dimension_numbers: ScatterDimensionNumbers,
    *,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    mode: str | GatherScatterMode | None = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """Computes ``lax.scatter_add``, with any function in place of the sum.

    Updates to a repeated index are applied in order, and low-precision floats are combined in
    float32. The operand, the updates and values that the function closes over get gradients.

    Args:
        operand: The array to update.
        scatter_indices: Integer indices, with the coordinates in the last dimension.
        updates: The values to combine with the operand.
        update_computation: Each updated element becomes ``update_computation(current, update)``.
        dimension_numbers: A ``lax.ScatterDimensionNumbers``.
        indices_are_sorted: A promise that the indices are sorted.
        unique_indices: A promise that no element is updated twice.
        mode: What to do with an index that is out of bounds, as in ``lax.scatter``. By default
            its update is dropped.
        out_sharding: The result's sharding over Explicit mesh axes.

    Returns:
        An array shaped like ``operand``.

    Raises:
        TypeError: If ``update_computation`` does not return a scalar of the operand's dtype.

    Examples:
        >>> numbers = jax.lax.ScatterDimensionNumbers((), (0,), (0,))
        >>> indices, digits = jnp.array([[0], [0], [1]]), jnp.array([4, 2, 7])
        >>> print(ops.scatter(jnp.zeros(2, int), indices, digits, lambda a, b: 10 * a + b, numbers))
        [42  7]
    """
    hints = ("indices_are_sorted", indices_are_sorted), ("unique_indices", unique_indices)
    mode = compat.parse_scatter_mode(GatherScatterMode.FILL_OR_DROP if mode is None else mode)

    def run(operand: jax.Array, indices: jax.Array, updates: jax.Array) -> jax.Array:
        combine = trace_reducer("update_computation", update_computation, operand)
        numbers = to_hashable(dimension_numbers)
        return scatter_traced(combine, operand, indices, updates, numbers, mode, hints)

    arrays = [jnp.asarray(x) for x in (operand, scatter_indices, updates)]
    result = auto_partition(run, arrays, jax.typeof(arrays[0]).sharding.spec)
    return result if out_sharding is None else jax.reshard(result, out_sharding)


def scatter_mul(
    operand: ArrayLike,
    scatter_indices: ArrayLike,
    updates: ArrayLike,
    dimension_numbers: ScatterDimensionNumbers,
    *,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    mode: str | GatherScatterMode | None = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """Computes ``lax.scatter_mul``, with exact gradients at repeated indices, even at zeros.

    Args:
        operand: The array to update.
        scatter_indices: Integer indices, with the coordinates in the last dimension.
        updates: The values to multiply the operand by.
        dimension_numbers: A ``lax.ScatterDimensionNumbers``.
        indices_are_sorted: A promise that the indices are sorted.
        unique_indices: A promise that no element is updated twice.
        mode: What to do with an index that is out of bounds, as in ``lax.scatter``. By default
            its update is dropped.
        out_sharding: The result's sharding over Explicit mesh axes.

    Returns:
        An array shaped like ``operand``.

    Examples:
        >>> numbers = jax.lax.ScatterDimensionNumbers((), (0,), (0,))
        >>> at = jnp.array([[0], [0], [1]])
        >>> total = lambda updates: ops.scatter_mul(jnp.ones(2), at, updates, numbers).sum()
        >>> print(jax.grad(total)(jnp.array([2.0, 3.0, 4.0])))
        [3. 2. 1.]
    """
    return scatter(
        operand,
        scatter_indices,
        updates,
        lax.mul,
        dimension_numbers,
        indices_are_sorted=indices_are_sorted,
        unique_indices=unique_indices,
        mode=mode,
        out_sharding=out_sharding,
    )


@partial(jax.jit, static_argnums=(4, 5, 6))
def scatter_traced(
    combine: ScalarFunction,
    operand: jax.Array,
    indices: jax.Array,
    updates: jax.Array,
    numbers: ScatterDimensionNumbers,
    mode: GatherScatterMode = GatherScatterMode.FILL_OR_DROP,
    hints: tuple[tuple[str, bool], ...] = (),
) -> jax.Array:
    """Computes ``scatter`` with a function that is already traced."""
    options: dict[str, Any] = {"dimension_numbers": numbers, "mode": mode, **dict(hints)}
    # Let lax check the arguments.
    jax.eval_shape(partial(lax.scatter, **options), operand, indices, updates)
    if operand.size == 0 or updates.size == 0:
        return operand
    # As in ``dynamic_update_slice``, the updates may have been read from the operand.
    values, updates = cast_to_arguments(combine, [operand, fusion_barrier(updates)])
    if indices.dtype.itemsize == 8:  # lax wraps them to 32 bits wherever it gathers.
        max_index = max([2**31 - 1, *filter(is_static, operand.shape)])
        indices = jnp.clip(indices, -1 if indices.dtype.kind == "i" else 0, max_index)

    in_order = partial(_scatter_in_order, combine, numbers=numbers, mode=mode)
    if not operand.ndim:  # XLA's own scatter fails on a scalar.
        result = in_order(values, indices, updates)
    elif lax_scatter := _find_lax_scatter(combine, mode, options.get("unique_indices", False)):
        result = lax_scatter(values, indices, updates, **options)
    elif combine.primitive is lax.mul_p:  # lax has the result, but not its derivative.
        multiply = jax.custom_jvp(partial(lax.scatter_mul, **options))
        multiply.defjvp(partial(jax.jvp, in_order))
        result = multiply(values, indices, updates)
    else:
        result = in_order(values, indices, updates)
    return result.astype(operand.dtype)


def _find_lax_scatter(
    combine: ScalarFunction, mode: GatherScatterMode, unique_indices: bool
) -> Callable[..., jax.Array] | None:
    """Returns the lax scatter that applies ``combine`` and is differentiable, if there is one."""
    if list(combine.jaxpr.outvars) == [combine.jaxpr.invars[1]]:
        return lax.scatter
    scatters: dict[Primitive | None, Callable[..., jax.Array]] = {
        lax.add_p: lax.scatter_add,
        lax.sub_p: lax.scatter_sub,
    }
    if unique_indices:
        scatters[lax.mul_p] = lax.scatter_mul
    if mode != GatherScatterMode.CLIP:  # JAX 0.10 gives these a wrong gradient at clipped indices.
        scatters |= {lax.max_p: lax.scatter_max, lax.min_p: lax.scatter_min}
    return scatters.get(combine.primitive)


def _scatter_in_order(
    combine: ScalarFunction,
    operand: jax.Array,
    indices: jax.Array,
    updates: jax.Array,
    *,
    numbers: ScatterDimensionNumbers,
    mode: GatherScatterMode,
) -> jax.Array:
    """Rewrites any scatter as a scatter of rows.

    A row consists of the dimensions that are not indexed and that every update covers in full.
    """
    collapsed_dims = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    window_dims = [dim for dim in range(operand.ndim) if dim not in collapsed_dims]
    to_update_dim = dict(zip(window_dims, numbers.update_window_dims, strict=True))
    row_dims = [
        dim
        for dim in window_dims
        if dim not in numbers.scatter_dims_to_operand_dims
        and updates.shape[to_update_dim[dim]] == operand.shape[dim]
    ]
    grid = [1 if dim in row_dims else size for dim, size in enumerate(operand.shape)]
    slice_sizes = [
        1 if dim in row_dims or dim in collapsed_dims else updates.shape[to_update_dim[dim]]
        for dim in range(operand.ndim)
    ]
    # The matching gather of the row numbers finds the row that each update lands on.
    num_rows = math.prod(grid)
    targets = lax.gather(
        jnp.arange(num_rows).reshape(grid),
        indices,
        lax.GatherDimensionNumbers._make(numbers),
        slice_sizes,
        mode=mode,
        fill_value=-1,
    )
    last_dims = range(-len(row_dims), 0)
    table = jnp.moveaxis(operand, row_dims, last_dims)
    rows = jnp.moveaxis(updates, [to_update_dim[dim] for dim in row_dims], last_dims)
    result = _scatter_rows(
        combine, table.reshape(num_rows, -1), targets.ravel(), rows.reshape(targets.size, -1)
    )
    return jnp.moveaxis(result.reshape(table.shape), last_dims, row_dims)


def _scatter_rows(
    combine: ScalarFunction, table: jax.Array, targets: jax.Array, rows: jax.Array
) -> jax.Array:
    """Sorts ``rows`` by target and folds them in one segmented scan. Target -1 is dropped."""
    targets, order = sort_key_val(targets, jnp.arange(targets.shape[0]))
    rows = rows.at[order].get(unique_indices=True)
    is_valid = targets >= 0
    is_first = (targets != jnp.pad(targets[:-1], (1, 0), constant_values=-1)) | ~is_valid
    is_last = targets != jnp.pad(targets[1:], (0, 1), constant_values=-1)

    def step(total: jax.Array, inputs: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        is_first, is_valid, current, row = inputs
        where = jnp.broadcast_to(is_valid, row.shape)
        (total,) = apply_reducer(combine, [jnp.where(is_first, current, total)], [row], where)
        return total, total

    _, totals = lax.scan(step, jnp.zeros_like(rows[0]), (is_first, is_valid, table[targets], rows))
    # Only a target's last total is written. Each other one gets a unique index past the end.
    indices = jnp.where(is_last & is_valid, targets, table.shape[0] + jnp.arange(targets.shape[0]))
    return table.at[indices].set(totals, mode="drop", unique_indices=True)

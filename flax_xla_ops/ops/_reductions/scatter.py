"""``scatter_mul``, and a scatter that takes any function."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from flax_xla_ops._core.arguments import to_hashable
from flax_xla_ops._core.meshes import auto_partition
from flax_xla_ops._core.scalar_function import ScalarFunction
from flax_xla_ops._core.shapes import is_static
from flax_xla_ops._lowering.portable.fusion import fusion_barrier
from flax_xla_ops.ops._reductions.reducers import applied, as_arguments, trace_reducer
from flax_xla_ops.ops._sorting.sort import sort_key_val

Numbers = lax.ScatterDimensionNumbers
Mode = lax.GatherScatterMode


def scatter(
    operand: ArrayLike,
    scatter_indices: ArrayLike,
    updates: ArrayLike,
    update_computation: Callable[[Any, Any], Any],
    dimension_numbers: Numbers,
    *,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    mode: str | Mode | None = None,
    out_sharding: Any = None,
) -> jax.Array:
    """``lax.scatter_add``, with any function in place of the sum.

    Each element that an update meets becomes ``update_computation(current, update)``.
    Repeated indices are applied in order, narrow floats in float32. It is differentiable
    in the operand, the updates and what the function closes over.

    Examples:
        >>> numbers = jax.lax.ScatterDimensionNumbers((), (0,), (0,))
        >>> indices, digits = jnp.array([[0], [0], [1]]), jnp.array([4, 2, 7])
        >>> print(ops.scatter(jnp.zeros(2, int), indices, digits, lambda a, b: 10 * a + b, numbers))
        [42  7]
    """
    hints = ("indices_are_sorted", indices_are_sorted), ("unique_indices", unique_indices)
    mode = Mode.from_any(Mode.FILL_OR_DROP if mode is None else mode)

    def run(operand: jax.Array, indices: jax.Array, updates: jax.Array) -> jax.Array:
        combine = trace_reducer("update_computation", update_computation, operand)
        return scatter_by(
            combine, operand, indices, updates, to_hashable(dimension_numbers), mode, hints
        )

    arrays = [jnp.asarray(x) for x in (operand, scatter_indices, updates)]
    result = auto_partition(run, arrays, jax.typeof(arrays[0]).sharding.spec)
    return result if out_sharding is None else jax.reshard(result, out_sharding)


def scatter_mul(
    operand: ArrayLike,
    scatter_indices: ArrayLike,
    updates: ArrayLike,
    dimension_numbers: Numbers,
    *,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    mode: str | Mode | None = None,
    out_sharding: Any = None,
) -> jax.Array:
    """``lax.scatter_mul``, with exact gradients at repeated indices, zeros included.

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
def scatter_by(
    combine: ScalarFunction,
    operand: jax.Array,
    indices: jax.Array,
    updates: jax.Array,
    numbers: Numbers,
    mode: Mode = Mode.FILL_OR_DROP,
    hints: tuple[tuple[str, bool], ...] = (),
) -> jax.Array:
    """``scatter``, once its function is traced."""
    options: dict[str, Any] = {"dimension_numbers": numbers, "mode": mode, **dict(hints)}
    jax.eval_shape(partial(lax.scatter, **options), operand, indices, updates)  # lax's checks
    if operand.size == 0 or updates.size == 0:
        return operand
    # As in ``dynamic_update_slice``, the updates may have been read from the operand.
    wide, updates = as_arguments(combine, [operand, fusion_barrier(updates)])
    if indices.dtype.itemsize == 8:  # lax wraps them to 32 bits wherever it gathers
        most = max([2**31 - 1, *filter(is_static, operand.shape)])
        indices = jnp.clip(indices, -1 if indices.dtype.kind == "i" else 0, most)
    in_order = partial(_in_order, numbers=numbers, mode=mode)
    if not operand.ndim:  # XLA's own scatter fails on a scalar
        result = in_order(combine, wide, indices, updates)
    elif native := _native(combine, mode, options.get("unique_indices", False)):
        result = native(wide, indices, updates, **options)
    elif combine.primitive is lax.mul_p:
        product = jax.custom_jvp(partial(lax.scatter_mul, **options))
        product.defjvp(partial(jax.jvp, partial(in_order, combine)))
        result = product(wide, indices, updates)
    else:
        result = in_order(combine, wide, indices, updates)
    return result.astype(operand.dtype)


def _native(combine: ScalarFunction, mode: Mode, unique: bool) -> Callable[..., jax.Array] | None:
    """The scatter of lax's that does this and is differentiable, if there is one."""
    if list(combine.jaxpr.outvars) == [combine.jaxpr.invars[1]]:
        return lax.scatter
    differentiable: dict[Any, Any] = {
        lax.add_p: lax.scatter_add,
        lax.sub_p: lax.scatter_sub,
        lax.mul_p: lax.scatter_mul if unique else None,
    }
    if mode != Mode.CLIP:  # JAX 0.10 gives these a wrong gradient at clipped indices
        differentiable |= {lax.max_p: lax.scatter_max, lax.min_p: lax.scatter_min}
    return differentiable.get(combine.primitive)


def _in_order(
    combine: ScalarFunction,
    operand: jax.Array,
    indices: jax.Array,
    updates: jax.Array,
    *,
    numbers: Numbers,
    mode: Mode,
) -> jax.Array:
    """Reduces any scatter to one of whole rows, which are the dimensions that no index moves."""
    pointlike = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windowed = [dim for dim in range(operand.ndim) if dim not in pointlike]
    in_updates = dict(zip(windowed, numbers.update_window_dims, strict=True))
    whole = [
        dim
        for dim in windowed
        if dim not in numbers.scatter_dims_to_operand_dims
        and updates.shape[in_updates[dim]] == operand.shape[dim]
    ]
    grid = [1 if dim in whole else size for dim, size in enumerate(operand.shape)]
    window = [
        1 if dim in whole or dim in pointlike else updates.shape[in_updates[dim]]
        for dim in range(operand.ndim)
    ]
    count = math.prod(grid)
    row_numbers = jnp.arange(count).reshape(grid)
    targets = lax.gather(
        row_numbers,
        indices,
        lax.GatherDimensionNumbers._make(numbers),
        window,
        mode=mode,
        fill_value=-1,
    )
    last = range(-len(whole), 0)
    table = jnp.moveaxis(operand, whole, last)
    rows = jnp.moveaxis(updates, [in_updates[dim] for dim in whole], last)
    flat = table.reshape(count, -1), targets.ravel(), rows.reshape(targets.size, -1)
    return jnp.moveaxis(_scatter_rows(combine, *flat).reshape(table.shape), last, whole)


def _scatter_rows(
    combine: ScalarFunction, table: jax.Array, targets: jax.Array, rows: jax.Array
) -> jax.Array:
    """Brings each target's rows together and folds them in one pass. Target -1 is dropped."""
    targets, order = sort_key_val(targets, jnp.arange(targets.shape[0]))
    rows = rows.at[order].get(unique_indices=True)
    lands = targets >= 0
    opens = (targets != jnp.pad(targets[:-1], (1, 0), constant_values=-1)) | ~lands
    closes = targets != jnp.pad(targets[1:], (0, 1), constant_values=-1)

    def step(total: jax.Array, item: Any) -> tuple[jax.Array, jax.Array]:
        opens, lands, current, row = item
        live = jnp.broadcast_to(lands, row.shape)
        (total,) = applied(combine, [jnp.where(opens, current, total)], [row], live)
        return total, total

    _, totals = lax.scan(step, jnp.zeros_like(rows[0]), (opens, lands, table[targets], rows))
    # Every row that is not a target's last gets a place of its own past the end.
    places = jnp.where(closes & lands, targets, table.shape[0] + jnp.arange(targets.shape[0]))
    return table.at[places].set(totals, mode="drop", unique_indices=True)

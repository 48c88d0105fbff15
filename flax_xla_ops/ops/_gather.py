"""``embed``, and the gather behind ``xla_gather``. Their gradients are summed in float32."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from flax_xla_ops._core.dtypes import gather_with_float32_grad
from flax_xla_ops._core.meshes import auto_partition
from flax_xla_ops._core.specs import entry_axes


@jax.jit
def embed(table: ArrayLike, ids: ArrayLike) -> jax.Array:
    """``table[ids]``, with its gradient summed in float32 or wider.

    As in Flax, negative ids count from the end, and a row that does not exist is NaN.

    Args:
        table: ``[rows, *features]``.
        ids: Integers, of any shape.

    Examples:
        >>> table, ids = jnp.zeros((2, 1), jnp.bfloat16), jnp.zeros(1000, int)
        >>> print(jax.grad(lambda table: ops.embed(table, ids).sum())(table).ravel())
        [1000 0]
    """
    table, ids = jnp.asarray(table), jnp.asarray(ids)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"ids has dtype {ids.dtype}. Pass integers.")
    if table.ndim == 0:
        raise ValueError("table is a scalar. Pass an array of shape [rows, *features].")
    spec = _spec(_entries(ids), _entries(table)[1:], range(ids.ndim, ids.ndim + table.ndim - 1))
    return auto_partition(
        partial(gather_with_float32_grad, partial(jnp.take, axis=0)), (table, ids), spec
    )


@partial(jax.jit, static_argnums=(2, 3, 4))
def clamped_gather(
    x: jax.Array,
    starts: jax.Array,
    numbers: lax.GatherDimensionNumbers,
    sizes: tuple[int, ...],
    is_sorted: bool,
) -> jax.Array:
    """``lax.gather``. In its default mode, that gives a clamped slice no gradient."""
    options: dict[str, Any] = {"slice_sizes": sizes, "indices_are_sorted": is_sorted}
    read = partial(lax.gather, dimension_numbers=numbers, mode="clip", **options)
    jax.eval_shape(read, *(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in (x, starts)))  # checks
    if not x.ndim:  # XLA fails on the scatter that is this gather's gradient
        return gather_with_float32_grad(partial(jnp.broadcast_to, shape=starts.shape[:-1]), x)
    windows = [
        entry if sizes[dim] == x.shape[dim] else None
        for dim, entry in enumerate(_entries(x))
        if dim not in (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    ]
    spec = _spec(_entries(starts)[:-1], windows, numbers.offset_dims)
    return auto_partition(partial(gather_with_float32_grad, read), (x, starts), spec)


def _entries(x: jax.Array) -> list[Any]:
    return list(jax.typeof(x).sharding.spec)


def _spec(of_indices: list[Any], of_windows: list[Any], window_dims: Sequence[int]) -> jax.P:
    """A gather's result is split as its indices are, and over other axes as its operand is."""
    entries, taken = list(of_indices), {name for e in of_indices for name in entry_axes(e)}
    for dim, entry in zip(window_dims, of_windows, strict=True):
        entries.insert(dim, None if taken & {*entry_axes(entry)} else entry)
    return jax.P(*entries)

"""``embed``, and the gather behind ``xla_gather``. Their gradients are summed in float32."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from flax_xla_ops._core.dtypes import gather_with_float32_grad
from flax_xla_ops._core.meshes import auto_partition
from flax_xla_ops._core.specs import entry_axes
from flax_xla_ops._core.types import Shape, SpecEntry


@jax.jit
def embed(table: ArrayLike, ids: ArrayLike) -> jax.Array:
    """Returns ``table[ids]``, and sums its gradient in at least float32.

    As in Flax, negative ids count from the end, and a row that does not exist is NaN.

    Args:
        table: Shape ``[rows, *features]``.
        ids: Integers, of any shape.

    Returns:
        An array of shape ``[*ids.shape, *features]``.

    Raises:
        TypeError: If ``ids`` are not integers.
        ValueError: If ``table`` is a scalar.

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
    feature_dims = range(ids.ndim, ids.ndim + table.ndim - 1)
    spec = _infer_out_spec(_spec_entries(ids), _spec_entries(table)[1:], feature_dims)
    take_rows = partial(gather_with_float32_grad, partial(jnp.take, axis=0))
    return auto_partition(take_rows, (table, ids), spec)


@partial(jax.jit, static_argnums=(2, 3, 4))
def clamped_gather(
    x: jax.Array,
    starts: jax.Array,
    numbers: lax.GatherDimensionNumbers,
    sizes: Shape,
    is_sorted: bool,
) -> jax.Array:
    """Computes ``lax.gather``, but gives a clamped slice the gradient that lax's default drops."""
    gather = partial(
        lax.gather,
        dimension_numbers=numbers,
        slice_sizes=sizes,
        indices_are_sorted=is_sorted,
        mode="clip",
    )
    # Let lax check the arguments.
    jax.eval_shape(gather, *(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in (x, starts)))
    if not x.ndim:  # XLA fails on the scatter that is this gather's gradient.
        return gather_with_float32_grad(partial(jnp.broadcast_to, shape=starts.shape[:-1]), x)
    offset_entries = [
        entry if sizes[dim] == x.shape[dim] else None
        for dim, entry in enumerate(_spec_entries(x))
        if dim not in (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    ]
    spec = _infer_out_spec(_spec_entries(starts)[:-1], offset_entries, numbers.offset_dims)
    return auto_partition(partial(gather_with_float32_grad, gather), (x, starts), spec)


def _spec_entries(x: jax.Array) -> list[SpecEntry]:
    return list(jax.typeof(x).sharding.spec)


def _infer_out_spec(
    index_entries: list[SpecEntry], offset_entries: list[SpecEntry], offset_dims: Sequence[int]
) -> jax.P:
    """Shards a gather's result as its indices are, and over other mesh axes as its operand is."""
    entries = list(index_entries)
    used = {axis for entry in index_entries for axis in entry_axes(entry)}
    for dim, entry in zip(offset_dims, offset_entries, strict=True):
        entries.insert(dim, entry if used.isdisjoint(entry_axes(entry)) else None)
    return jax.P(*entries)

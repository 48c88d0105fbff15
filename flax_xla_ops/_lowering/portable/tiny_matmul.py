"""Computes a large batch of tiny matmuls as one elementwise loop.

XLA's own CPU code for them is slower, and for 4x4 matrices a hundred times so.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from flax_xla_ops._core.dtypes import upcast
from flax_xla_ops._core.shapes import Index, is_static, unravel_index
from flax_xla_ops._lowering.partitioning import UNPARTITIONED, AutoPartitioning
from flax_xla_ops._lowering.portable.fusion import materialize
from flax_xla_ops._lowering.portable.unrolling import fused_sum
from flax_xla_ops._lowering.portable.windows.taps import strided_slice

_MIN_BATCH, _MAX_SIDE = 32, 12


def is_tiny_matmul(
    lhs_shape: Sequence[int],
    rhs_shape: Sequence[int],
    dimension_numbers: Sequence[Sequence[Sequence[int]]],
) -> bool:
    """Returns whether a ``dot_general`` of these shapes is a large batch of tiny matmuls."""
    (lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch) = dimension_numbers
    batch = math.prod(lhs_shape[dim] for dim in lhs_batch)
    m = _count_free_elements(lhs_shape, (*lhs_contracting, *lhs_batch))
    k = math.prod(lhs_shape[dim] for dim in lhs_contracting)
    n = _count_free_elements(rhs_shape, (*rhs_contracting, *rhs_batch))
    if not is_static(batch, m, k, n):
        return False
    shortest, middle, longest = sorted((m, k, n))  # the gradients' matmuls permute them
    return batch >= _MIN_BATCH and shortest >= 2 and middle >= 4 and longest <= _MAX_SIDE


def _count_free_elements(shape: Sequence[int], other_dims: Sequence[int]) -> int:
    return math.prod(size for dim, size in enumerate(shape) if dim not in other_dims)


def tiny_dot_general(
    lhs: jax.Array, rhs: jax.Array, *, partitioning: AutoPartitioning, mapped: bool, **params: Any
) -> jax.Array:
    """Computes ``lax.dot_general_p``, leaving to lax all but tiny float matmuls on one device."""
    contracting, batch = numbers = params["dimension_numbers"]
    is_plain = isinstance(params["precision"], tuple | None) and lhs.dtype == rhs.dtype
    is_tiny = partitioning == UNPARTITIONED and is_tiny_matmul(lhs.shape, rhs.shape, numbers)
    if not (is_plain and is_tiny and jnp.issubdtype(lhs.dtype, jnp.floating)):
        return lax.dot_general_p.bind(lhs, rhs, **params | {"out_sharding": None})

    dtype = lhs.dtype if (preferred := params["preferred_element_type"]) is None else preferred
    accumulator = jnp.promote_types(upcast(lhs).dtype, dtype)

    def rearrange(x: jax.Array, contracting: Sequence[int], batch: Sequence[int]) -> jax.Array:
        """Orders the dimensions as ``[*contracting, *batch, *free]``."""
        x = materialize(x.astype(accumulator))
        return jnp.moveaxis(x, (*contracting, *batch), range(len(contracting) + len(batch)))

    # Make both operands broadcast to [*contracting, *batch, *lhs_free, *rhs_free].
    a, b = map(rearrange, (lhs, rhs), contracting, batch)
    num_shared = len(contracting[0]) + len(batch[0])
    a, b = (
        lax.expand_dims(a, range(a.ndim, a.ndim + b.ndim - num_shared)),
        lax.expand_dims(b, range(num_shared, a.ndim)),
    )
    sizes = [lhs.shape[dim] for dim in contracting[0]]

    def outer_product(index: Index) -> jax.Array:
        dims, slices = range(len(sizes)), [(i, 1, 1) for i in unravel_index(index, sizes)]
        return lax.squeeze(strided_slice(a, dims, slices) * strided_slice(b, dims, slices), dims)

    return materialize(fused_sum(outer_product, math.prod(sizes)).astype(dtype))

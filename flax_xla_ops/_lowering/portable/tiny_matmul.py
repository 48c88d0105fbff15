"""Many products of tiny matrices, as one elementwise loop.

XLA's own CPU code for them is slower, and for 4x4 matrices a hundred times so.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from flax_xla_ops._core.dtypes import upcast
from flax_xla_ops._core.shapes import is_static, unravel_index
from flax_xla_ops._lowering.partitioning import UNPARTITIONED, AutoPartitioning
from flax_xla_ops._lowering.portable.fusion import materialize
from flax_xla_ops._lowering.portable.unrolling import fused_sum
from flax_xla_ops._lowering.portable.windows.taps import take

_LEAST_MATRICES, _LONGEST_SIDE = 32, 12


def is_tiny_matmul(lhs: Sequence[int], rhs: Sequence[int], dimension_numbers: Any) -> bool:
    """Whether a ``dot_general`` of these shapes is many tiny products."""
    (summed, right_summed), (batch, right_batch) = dimension_numbers
    left = [size for dim, size in enumerate(lhs) if dim not in (*summed, *batch)]
    right = [size for dim, size in enumerate(rhs) if dim not in (*right_summed, *right_batch)]
    parts = [lhs[dim] for dim in batch], left, [lhs[dim] for dim in summed], right
    count, *sides = map(math.prod, parts)
    if not is_static(count, *sides):
        return False
    shortest, middle, longest = sorted(sides)  # the gradients' products permute them
    return count >= _LEAST_MATRICES and shortest >= 2 and middle >= 4 and longest <= _LONGEST_SIDE


def tiny_dot_general(
    lhs: jax.Array, rhs: jax.Array, *, partitioning: AutoPartitioning, mapped: bool, **params: Any
) -> Any:
    summed, batch = params["dimension_numbers"]
    dtype = lhs.dtype if (wanted := params["preferred_element_type"]) is None else wanted
    sizes = [lhs.shape[dim] for dim in summed[0]]
    plain = isinstance(params["precision"], tuple | None) and lhs.dtype == rhs.dtype
    tiny = partitioning == UNPARTITIONED and is_tiny_matmul(lhs.shape, rhs.shape, (summed, batch))
    if not (plain and tiny and jnp.issubdtype(lhs.dtype, jnp.floating)):
        return lax.dot_general_p.bind(lhs, rhs, **params | {"out_sharding": None})

    wide = jnp.promote_types(upcast(lhs).dtype, dtype)

    def ordered(x: jax.Array, summed: Any, batch: Any) -> jax.Array:
        """``[*summed, *batch, *own]``."""
        x = materialize(x.astype(wide))
        return jnp.moveaxis(x, (*summed, *batch), range(len(summed) + len(batch)))

    a, b = map(ordered, (lhs, rhs), summed, batch)
    shared = len(sizes) + len(batch[0])
    a, b = (
        lax.expand_dims(a, range(a.ndim, a.ndim + b.ndim - shared)),
        lax.expand_dims(b, range(shared, a.ndim)),
    )

    def term(index: int) -> jax.Array:
        dims, runs = range(len(sizes)), [(at, 1, 1) for at in unravel_index(index, sizes)]
        return lax.squeeze(take(a, dims, runs) * take(b, dims, runs), dims)

    return materialize(fused_sum(term, math.prod(sizes)).astype(dtype))

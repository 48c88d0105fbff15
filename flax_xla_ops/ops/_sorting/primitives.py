"""Overrides of lax's sort and top-k primitives."""

from collections.abc import Iterator
from typing import Any

from jax import lax

from flax_xla_ops._core.primitives.override import LoweringOverride
from flax_xla_ops._core.types import Aval
from flax_xla_ops._lowering.dispatch import register_override
from flax_xla_ops._lowering.partitioning import ParallelDim
from flax_xla_ops._lowering.portable.sort import sort_by_integer_keys, top_k_by_integer_keys


def _parallel_dims(*avals: Aval, **params: Any) -> Iterator[ParallelDim]:
    """Yields every dimension except the sorted one."""
    sorted_dim = params.get("dimension", params.get("axis"))
    return ((dim,) * (len(avals) + 1) for dim in range(avals[0].ndim) if dim != sorted_dim)


SORT = LoweringOverride(lax.sort_p)
register_override(SORT, sort_by_integer_keys, _parallel_dims)

TOP_K = LoweringOverride(lax.top_k_p)
register_override(TOP_K, top_k_by_integer_keys, _parallel_dims)

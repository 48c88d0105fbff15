"""Sorts. On the CPU they run on integer keys, for which XLA has a much faster path."""

from flax_xla_ops.ops.sorting.functions import sort, sort_key_val, top_k
from flax_xla_ops.ops.sorting.network import sort_with

__all__ = ["sort", "sort_key_val", "sort_with", "top_k"]

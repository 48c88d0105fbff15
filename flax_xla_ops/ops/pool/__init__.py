"""Pooling, with Flax's interface."""

from flax_xla_ops.ops.pool.functions import avg_pool, max_pool, min_pool

__all__ = ["avg_pool", "max_pool", "min_pool"]

"""Attention whose scores are never whole in memory."""

from flax_xla_ops.ops.attention.function import dot_product_attention

__all__ = ["dot_product_attention"]

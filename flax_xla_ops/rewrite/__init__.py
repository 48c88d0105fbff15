"""``accelerate``: swaps stock primitives for ours in code that cannot be edited."""

from flax_xla_ops.rewrite._accelerate import Accelerated, accelerate
from flax_xla_ops.rewrite._report import Entry, Report

__all__ = ["Accelerated", "Entry", "Report", "accelerate"]

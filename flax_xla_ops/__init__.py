"""XLA's primitives as fast, differentiable drop-in layers.

``ops`` and ``spmd`` need only JAX. ``from flax_xla_ops import nnx`` loads Flax.
"""

from flax_xla_ops import ops, spmd
from flax_xla_ops._core.allocator import keep_freed_memory

__all__ = ["keep_freed_memory", "ops", "spmd"]

"""XLA's primitives as fast, differentiable drop-in layers.

``ops`` and ``spmd`` need only JAX. ``from flax_xla_ops import nnx`` loads Flax.
"""

from flax_xla_ops import ops, spmd

__all__ = ["ops", "spmd"]

"""XLA's primitives as fast, differentiable drop-in layers.

``ops``, ``spmd``, ``accelerate`` and the ``xla_*`` functions need only JAX.
``from flax_xla_ops import nnx`` loads Flax.
"""

from flax_xla_ops import ops, spmd, xla
from flax_xla_ops._core.allocator import keep_freed_memory
from flax_xla_ops.rewrite import accelerate
from flax_xla_ops.xla import *  # noqa: F403

__all__ = ["accelerate", "keep_freed_memory", "ops", "spmd"]
__all__ += xla.__all__

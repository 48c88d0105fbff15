"""A ``while_loop`` with reverse mode."""

from flax_xla_ops.ops.loops.loop import while_loop

__all__ = ["while_loop"]

"""Reductions, windows and scatters that take any differentiable function."""

from flax_xla_ops.ops.reductions.scatter import scatter, scatter_mul
from flax_xla_ops.ops.reductions.select import select_and_scatter
from flax_xla_ops.ops.reductions.whole import reduce
from flax_xla_ops.ops.reductions.window import reduce_window

__all__ = ["reduce", "reduce_window", "scatter", "scatter_mul", "select_and_scatter"]

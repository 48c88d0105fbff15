"""Reductions, windows and scatters that take any differentiable function."""

"""Tools for defining JAX primitives and their derivative and batching rules."""

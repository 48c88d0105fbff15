"""Implementations in plain JAX, which XLA can partition and ``jax.export`` can serialise."""

"""A drop-in for ``flax.linen``."""

"""Drop-in layers for Keras 3 on JAX, and ``accelerate`` for models that are already built."""

from flax_xla_ops.keras import _backend as _backend  # first, to explain a failed Keras import
from flax_xla_ops.keras import layers
from flax_xla_ops.keras._accelerate.accelerate import accelerate

__all__ = ["accelerate", "layers"]

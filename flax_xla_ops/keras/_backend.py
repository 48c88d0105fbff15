"""Checks, on import, that Keras is installed and runs on JAX."""

_USE_JAX = "Set the environment variable KERAS_BACKEND=jax before Keras is first imported."

try:
    import keras
except ModuleNotFoundError as error:
    if error.name == "keras":
        raise ModuleNotFoundError(
            "flax_xla_ops.keras needs Keras 3, which is not installed. "
            "Run: pip install 'flax-xla-ops[keras]'",
            name="keras",
        ) from error
    raise ImportError(
        f"flax_xla_ops.keras needs Keras's JAX backend, and Keras failed to import {error.name}. "
        + _USE_JAX
    ) from error

if (_name := keras.backend.backend()) != "jax":
    raise ImportError(
        f"flax_xla_ops.keras needs Keras's JAX backend, but the backend is {_name!r}. {_USE_JAX}"
    )

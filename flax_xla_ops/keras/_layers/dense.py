"""``Dense``, ``EinsumDense``, ``Embedding`` and ``Activation``.

Keras quantizes a subclass only if it defines ``_quantization_geometry`` itself, as
``keras.src.quantizers.geometry`` documents. A quantized layer runs Keras's own code.
"""

from typing import Any

import jax
import jax.numpy as jnp
import keras

from flax_xla_ops import ops
from flax_xla_ops.keras._layers.base import (
    activated,
    apply_bias_and_activation,
    array,
    replaces_stock,
)


@replaces_stock
class Dense(keras.layers.Dense):
    """``keras.layers.Dense`` on ``ops.dot_general``. On shards it never communicates."""

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        if not isinstance(inputs, jax.Array):  # sparse
            return super().call(inputs, training)
        kernel = array(self.kernel)
        dtype = jnp.result_type(inputs, kernel)
        dimensions = (((inputs.ndim - 1,), (0,)), ((), ()))
        y = ops.dot_general(inputs.astype(dtype), kernel.astype(dtype), dimensions)
        return apply_bias_and_activation(self, y)

    def _quantization_geometry(self) -> Any:
        return super()._quantization_geometry()


@replaces_stock
class EinsumDense(keras.layers.EinsumDense):
    """``keras.layers.EinsumDense`` on ``ops.einsum``."""

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        return apply_bias_and_activation(
            self, ops.einsum(self.equation, inputs, array(self.kernel))
        )

    def _quantization_geometry(self) -> Any:
        return super()._quantization_geometry()


@replaces_stock
class Embedding(keras.layers.Embedding):
    """``keras.layers.Embedding`` on ``ops.embed``: the table's gradient is summed in float32."""

    def call(self, inputs: Any) -> jax.Array:
        ids = keras.ops.convert_to_tensor(inputs, sparse=False)
        if ids.dtype not in ("int32", "int64"):
            ids = ids.astype("int32")
        return ops.embed(array(self.embeddings), ids).astype(self.compute_dtype)

    def _quantization_geometry(self) -> Any:
        return super()._quantization_geometry()


@replaces_stock
class Activation(keras.layers.Activation):
    """``keras.layers.Activation``, with ``"gelu"`` on ``ops.gelu``."""

    def call(self, inputs: Any) -> Any:
        return activated(self.activation, inputs)

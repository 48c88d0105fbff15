"""``Dense``, ``EinsumDense`` and ``Embedding``.

Keras quantizes a subclass only if it defines ``_quantization_geometry`` itself, as
``test_keras_quantizes_a_subclass_that_defines_its_geometry`` checks. A quantized layer runs Keras's
own code.
"""

from typing import Any

import jax
import jax.numpy as jnp
import keras
from jax.typing import ArrayLike

from flax_xla_ops import ops
from flax_xla_ops.keras._layers.activation import apply_bias_and_activation
from flax_xla_ops.keras._registry import register_replacement
from flax_xla_ops.keras._variables import read_variable


@register_replacement
class Dense(keras.layers.Dense):
    """Applies a dense layer with ``ops.dot_general``.

    In per-shard code it never communicates, so follow a kernel that is split by rows with
    ``spmd.all_reduce``. Sparse inputs and quantized layers run Keras's own code.

    Args:
        *args: As in ``keras.layers.Dense``.
        **kwargs: As in ``keras.layers.Dense``.

    Examples:
        >>> from flax_xla_ops.keras import layers
        >>> layers.Dense(2, kernel_initializer="ones")(jnp.array([[1.0, 2.0, 3.0]])).tolist()
        [[6.0, 6.0]]
    """

    def call(self, inputs: jax.Array, training: bool | None = None) -> jax.Array:
        """Returns ``activation(inputs @ kernel + bias)``, whatever ``training`` is."""
        if not isinstance(inputs, jax.Array):  # a sparse array
            return super().call(inputs, training)
        kernel = read_variable(self.kernel)
        dtype = jnp.result_type(inputs, kernel)
        dimension_numbers = (((inputs.ndim - 1,), (0,)), ((), ()))
        y = ops.dot_general(inputs.astype(dtype), kernel.astype(dtype), dimension_numbers)
        return apply_bias_and_activation(self, y)

    def _quantization_geometry(self) -> Any:
        return super()._quantization_geometry()


@register_replacement
class EinsumDense(keras.layers.EinsumDense):
    """Contracts its input with a kernel, using ``ops.einsum``.

    Args:
        *args: As in ``keras.layers.EinsumDense``.
        **kwargs: As in ``keras.layers.EinsumDense``.

    Examples:
        >>> from flax_xla_ops.keras import layers
        >>> heads = layers.EinsumDense("btf,fhd->bthd", output_shape=(None, 2, 3))
        >>> heads(jnp.ones((1, 5, 4))).shape
        (1, 5, 2, 3)
    """

    def call(self, inputs: jax.Array, training: bool | None = None) -> jax.Array:
        """Returns ``activation(einsum(inputs, kernel) + bias)``, whatever ``training`` is."""
        y = ops.einsum(self.equation, inputs, read_variable(self.kernel))
        return apply_bias_and_activation(self, y)

    def _quantization_geometry(self) -> Any:
        return super()._quantization_geometry()


@register_replacement
class Embedding(keras.layers.Embedding):
    """Looks ids up in a table, with ``ops.embed``.

    Unlike stock, it sums a low-precision table's gradient in float32.

    Args:
        *args: As in ``keras.layers.Embedding``.
        **kwargs: As in ``keras.layers.Embedding``.

    Examples:
        >>> from flax_xla_ops.keras import layers
        >>> layers.Embedding(10, 4)(jnp.array([[1, 7, 1]])).shape
        (1, 3, 4)
    """

    def call(self, inputs: ArrayLike) -> jax.Array:
        """Returns the table's row for each id in ``inputs``."""
        ids = keras.ops.convert_to_tensor(inputs, sparse=False)
        if ids.dtype not in ("int32", "int64"):
            ids = ids.astype("int32")
        return ops.embed(read_variable(self.embeddings), ids).astype(self.compute_dtype)

    def _quantization_geometry(self) -> Any:
        return super()._quantization_geometry()

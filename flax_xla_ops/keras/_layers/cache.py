"""``DynamicUpdateSlice``, a buffer that each call appends to."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
from jax.typing import ArrayLike

from flax_xla_ops._core import compat
from flax_xla_ops._core.types import Shape
from flax_xla_ops._layers.cache import buffer
from flax_xla_ops._layers.cache.append import parse_buffer_shape
from flax_xla_ops.keras._registry import register_serializable
from flax_xla_ops.keras._sharding.mesh import get_keras_mesh, put_on_keras_mesh
from flax_xla_ops.keras._sharding.specs import deserialize_specs, serialize_specs
from flax_xla_ops.keras._variables import assign_variable, read_variable


@register_serializable
class DynamicUpdateSlice(keras.Layer):
    """Appends each input to a buffer along ``axis``, with a write position for each row.

    The rows are the first dimension, unless that is ``axis``. Writing past the end raises
    ``IndexError``. A traced call cannot raise, so it drops that row's write, sets ``overflowed``
    and, in a float buffer, returns NaN in that row.

    Args:
        shape: The buffer's shape. It has the layer's compute dtype, to which inputs are cast.
        axis: The dimension that fills up.
        ring: Whether to wrap around to the start of a full buffer.
        spec: How the buffer is sharded.
        **kwargs: As in ``keras.Layer``.

    Attributes:
        buffer: The entries so far. Like the next two, it is a non-trainable weight.
        position: How many entries each row has been given. Assign to it to rewind.
        overflowed: Whether each row has been given more than it holds.

    Examples:
        >>> from flax_xla_ops.keras import layers
        >>> log = layers.DynamicUpdateSlice((2, 4), axis=1, dtype="int32")
        >>> _ = log(jnp.array([[1, 2], [3, 0]]), lengths=jnp.array([2, 1]))
        >>> print(log(jnp.array([[8], [9]])))
        [[1 2 8 0]
         [3 9 0 0]]
    """

    def __init__(
        self,
        shape: Sequence[int],
        axis: int,
        ring: bool = False,
        *,
        spec: jax.P | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.shape, self.axis, rows_shape = parse_buffer_shape(shape, axis)
        self.ring, self.spec = ring, spec
        specs: Sequence[jax.P | None] = buffer.make_specs(spec, self.axis) or [None] * 3
        self.buffer = self._add_state("buffer", self.shape, self.compute_dtype, specs[0])
        self.position = self._add_state("position", rows_shape, "int32", specs[1])
        self.overflowed = self._add_state("overflowed", rows_shape, "bool", specs[2])
        self.built = True

    def call(self, inputs: jax.Array, lengths: ArrayLike | None = None) -> jax.Array:
        """Appends ``inputs``, or each row's first ``lengths`` entries, and returns the buffer."""
        if compat.is_inferring_shapes(inputs):
            return read_variable(self.buffer)
        entries = put_on_keras_mesh(read_variable(self.buffer))
        position = put_on_keras_mesh(read_variable(self.position))
        y, state = buffer.append_to_buffer(
            entries, position, inputs, lengths, self.axis, self.ring, self.spec
        )
        for variable, value in zip(self.weights, state, strict=True):
            assign_variable(variable, value)
        return y

    def reset_state(self) -> None:
        """Empties the buffer."""
        for variable in self.weights:
            variable.assign(jnp.zeros(variable.shape, variable.dtype))

    def variable_specs(self) -> Iterator[tuple[keras.Variable, jax.P]]:
        """Yields each weight with the spec by which ``PerShard`` shards it, if there is a spec."""
        return zip(self.weights, buffer.make_specs(self.spec, self.axis), strict=False)

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> Shape:
        """Returns the buffer's shape, whatever ``input_shape`` is."""
        return tuple(self.shape)

    def get_config(self) -> dict[str, Any]:
        """Returns the constructor's arguments, with the spec as JSON."""
        config = {"shape": tuple(self.shape), "axis": self.axis, "ring": self.ring}
        return super().get_config() | config | {"spec": serialize_specs("spec", self.spec)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "DynamicUpdateSlice":
        """Returns the layer that a ``config`` from ``get_config`` describes."""
        return super().from_config(config | {"spec": deserialize_specs(config["spec"])})

    def _add_state(self, name: str, shape: Shape, dtype: str, spec: jax.P | None) -> keras.Variable:
        # Under a distribution, Keras reshards every assigned value to the variable's layout.
        mesh = get_keras_mesh()
        layout = None if mesh is None or spec is None else jax.NamedSharding(mesh, spec)
        return self.add_weight(
            shape, "zeros", dtype, name=name, trainable=False, autocast=False, layout=layout
        )

"""``DynamicUpdateSlice``."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras

from flax_xla_ops._layers.cache import buffer
from flax_xla_ops._layers.cache.append import parse_buffer_shape
from flax_xla_ops.keras._layers.base import array, serializable
from flax_xla_ops.keras._sharding.annotations import has_unknown_size, keras_mesh, on_mesh
from flax_xla_ops.keras._sharding.specs import decoded, encoded
from flax_xla_ops.keras._sharding.state import assign


@serializable
class DynamicUpdateSlice(keras.Layer):
    """A buffer that each call appends to along ``axis``, with a write position for each row.

    The rows are the first dimension, unless that is ``axis``. Writing past the end raises. When
    the call is traced, that row's write is dropped, ``overflowed`` is set, and its output is NaN.

    Args:
        shape: The buffer's. It has the layer's compute dtype, and updates are converted to that.
        axis: The dimension that fills up.
        ring: Go on at the start of a full buffer.
        spec: How the buffer lies on the mesh.

    Attributes:
        buffer: A non-trainable weight, as the next two are.
        position: How many entries each row has been given. Assign to it to rewind.
        overflowed: Whether that is more than it holds.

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
        self.shape, self.axis, rows = parse_buffer_shape(shape, axis)
        self.ring, self.spec = ring, spec
        specs: Any = buffer.make_specs(spec, self.axis) or [None] * 3
        self.buffer = self._state("buffer", self.shape, self.compute_dtype, specs[0])
        self.position = self._state("position", rows, "int32", specs[1])
        self.overflowed = self._state("overflowed", rows, "bool", specs[2])
        self.built = True

    def call(self, inputs: Any, lengths: Any = None) -> jax.Array:
        """Appends ``inputs``, or each row's first ``lengths`` entries. Returns the buffer."""
        if has_unknown_size(inputs):
            return array(self.buffer)
        before = on_mesh(array(self.buffer)), on_mesh(array(self.position))
        y, after = buffer.append_to_buffer(
            *before, inputs, lengths, self.axis, self.ring, self.spec
        )
        for variable, value in zip(self.weights, after, strict=True):
            assign(variable, value)
        return y

    def reset_state(self) -> None:
        """Empties the buffer."""
        for variable in self.weights:
            variable.assign(jnp.zeros(variable.shape, variable.dtype))

    def variable_specs(self) -> Iterator[tuple[Any, jax.P]]:
        """How ``PerShard`` lays out the weights."""
        return zip(self.weights, buffer.make_specs(self.spec, self.axis), strict=False)

    def compute_output_shape(self, input_shape: Any) -> tuple[int, ...]:
        return tuple(self.shape)

    def get_config(self) -> dict[str, Any]:
        own = {"shape": tuple(self.shape), "axis": self.axis, "ring": self.ring}
        return super().get_config() | own | {"spec": encoded("spec", self.spec)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "DynamicUpdateSlice":
        return super().from_config(config | {"spec": decoded(config["spec"])})

    def _state(self, name: str, shape: Any, dtype: str, spec: jax.P | None) -> Any:
        # Under a distribution, Keras moves whatever is assigned to the variable's layout.
        mesh = keras_mesh()
        lies = None if mesh is None or spec is None else jax.NamedSharding(mesh, spec)
        options = {"trainable": False, "autocast": False, "layout": lies}
        return self.add_weight(shape, "zeros", dtype, name=name, **options)

"""``Sharding`` and ``ReplicaId``."""

from typing import Any

import jax
import keras

from flax_xla_ops import spmd
from flax_xla_ops._core import compat
from flax_xla_ops._core.manual_axes import to_axis_tuple
from flax_xla_ops._core.specs import check_is_spec
from flax_xla_ops._core.types import AxisNames, PyTree
from flax_xla_ops.keras._registry import register_serializable
from flax_xla_ops.keras._sharding.mesh import put_on_keras_mesh
from flax_xla_ops.keras._sharding.specs import deserialize_specs, serialize_specs


@register_serializable
class Sharding(keras.Layer):
    """Shards its input and its gradient, as ``spmd.shard`` does.

    It uses JAX's current mesh, else the input's, else that of ``keras.distribution``. Without a
    mesh, it does nothing.

    Args:
        spec: How to shard the input.
        grad_spec: How to shard the gradient along Auto axes. The default is ``spec``.
        **kwargs: As in ``keras.Layer``.

    Examples:
        >>> import keras
        >>> from flax_xla_ops.keras import layers
        >>> with keras.distribution.DataParallel(devices=jax.devices()[:4]).scope():
        ...     y = layers.Sharding(jax.P("batch"))(jnp.ones((8, 3)))
        >>> y.addressable_shards[0].data.shape
        (2, 3)
    """

    def __init__(self, spec: jax.P, grad_spec: jax.P | None = None, **kwargs: Any) -> None:
        check_is_spec("spec", spec)
        check_is_spec("grad_spec", spec if grad_spec is None else grad_spec)
        super().__init__(**{"autocast": False, **kwargs})
        self.spec, self.grad_spec = spec, grad_spec
        self.supports_masking = True

    def call(self, inputs: PyTree) -> PyTree:
        """Returns ``inputs``, an array or a list or dict of them, sharded by ``spec``."""
        if compat.is_inferring_shapes(inputs):
            return inputs
        return spmd.shard(jax.tree.map(put_on_keras_mesh, inputs), self.spec, self.grad_spec)

    def compute_output_spec(self, inputs: PyTree) -> PyTree:
        """Returns symbolic tensors with the shapes and dtypes of ``inputs``."""
        return keras.tree.map_structure(lambda x: keras.KerasTensor(x.shape, x.dtype), inputs)

    def compute_output_shape(self, input_shape: PyTree) -> PyTree:
        """Returns ``input_shape``."""
        return input_shape

    def get_config(self) -> dict[str, Any]:
        """Returns the constructor's arguments, with the specs as JSON."""
        specs = {name: serialize_specs(name, getattr(self, name)) for name in ("spec", "grad_spec")}
        return super().get_config() | specs

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Sharding":
        """Returns the layer that a ``config`` from ``get_config`` describes."""
        specs = {name: deserialize_specs(config[name]) for name in ("spec", "grad_spec")}
        return super().from_config(config | specs)


@register_serializable
class ReplicaId(keras.Layer):
    """Returns this device's index along mesh axes, as ``spmd.replica_id`` does.

    Use it in ``PerShard``. Elsewhere the index is 0, or ``Shards`` under ``jax.set_mesh``.

    Args:
        axis_name: One mesh axis or several, from major to minor. The default is all that are
            manual.
        **kwargs: As in ``keras.Layer``.

    Examples:
        >>> import keras
        >>> from flax_xla_ops.keras import layers
        >>> x = keras.Input((), dtype="int32")
        >>> add_id = keras.Model(x, x + layers.ReplicaId("data")(x))
        >>> with jax.set_mesh(spmd.make_mesh(data=2)):
        ...     print(layers.PerShard(add_id, jax.P("data"), jax.P("data"))(jnp.zeros(4, "int32")))
        [0 0 1 1]
    """

    def __init__(self, axis_name: AxisNames | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.axis_name = None if axis_name is None else to_axis_tuple(axis_name)
        self.built = True

    def call(self, inputs: PyTree = None) -> PyTree:
        """Returns an int32 scalar. ``inputs`` only connects the layer to a Functional model."""
        return spmd.replica_id(self.axis_name)

    def compute_output_spec(self, inputs: PyTree = None) -> keras.KerasTensor:
        """Returns a symbolic int32 scalar, whatever ``inputs`` is."""
        return keras.KerasTensor((), "int32")

    def get_config(self) -> dict[str, Any]:
        """Returns the constructor's arguments."""
        return super().get_config() | {"axis_name": self.axis_name}

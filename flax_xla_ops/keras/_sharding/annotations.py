"""``Sharding`` and ``ReplicaId``, and the mesh of ``keras.distribution``."""

from typing import Any

import jax
import keras

from flax_xla_ops import spmd
from flax_xla_ops._core.manual_axes import to_axis_tuple
from flax_xla_ops._core.meshes import resolve_mesh
from flax_xla_ops._core.specs import check_is_spec
from flax_xla_ops._core.types import AxisNames
from flax_xla_ops.keras._layers.base import serializable
from flax_xla_ops.keras._sharding.specs import decoded, encoded


def keras_mesh() -> jax.sharding.Mesh | None:
    distribution = keras.distribution.distribution()
    return None if distribution is None else distribution.device_mesh.backend_mesh


def on_mesh(x: jax.Array) -> jax.Array:
    """Puts ``x`` on Keras's mesh if no other is in force: Keras does not make it JAX's."""
    if (mesh := keras_mesh()) is None or not resolve_mesh(x).empty:
        return x
    if isinstance(x, jax.core.Tracer):
        anywhere = jax.P(*[jax.P.UNCONSTRAINED] * x.ndim)
        return jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, anywhere))
    return jax.device_put(x, jax.NamedSharding(mesh, jax.P()))


def has_unknown_size(tree: Any) -> bool:
    """Whether Keras traces with a symbol for ``None``, only to find a custom layer's shapes.

    The symbols of ``jax.export`` have other names, and their trace must do the real work.
    """
    return any("dynamic_dimension" in str(x.shape) for x in jax.tree.leaves(tree))


@serializable
class Sharding(keras.Layer):
    """``spmd.shard``: lays its input out as ``spec`` says, and its gradient as ``grad_spec``.

    The mesh is JAX's current one, else the input's, else that of ``keras.distribution``. With
    none, it does nothing.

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

    def call(self, inputs: Any) -> Any:
        if has_unknown_size(inputs):
            return inputs
        return spmd.shard(jax.tree.map(on_mesh, inputs), self.spec, self.grad_spec)

    def compute_output_spec(self, inputs: Any) -> Any:
        return keras.tree.map_structure(lambda x: keras.KerasTensor(x.shape, x.dtype), inputs)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        specs = {name: encoded(name, getattr(self, name)) for name in ("spec", "grad_spec")}
        return super().get_config() | specs

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Sharding":
        specs = {name: decoded(config[name]) for name in ("spec", "grad_spec")}
        return super().from_config(config | specs)


@serializable
class ReplicaId(keras.Layer):
    """``spmd.replica_id``: in ``PerShard``, this device's position along ``axis_name``.

    The result is an int32 scalar. An input is ignored, and serves to place the layer in a
    Functional model.
    """

    def __init__(self, axis_name: AxisNames | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.axis_name = None if axis_name is None else to_axis_tuple(axis_name)
        self.built = True

    def call(self, inputs: Any = None) -> Any:
        return spmd.replica_id(self.axis_name)

    def compute_output_spec(self, inputs: Any = None) -> Any:
        return keras.KerasTensor((), "int32")

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"axis_name": self.axis_name}

"""The mesh of ``keras.distribution``, which Keras does not make JAX's current mesh."""

import jax
import keras

from flax_xla_ops._core import compat
from flax_xla_ops._core.meshes import resolve_mesh


def get_keras_mesh() -> jax.sharding.Mesh | None:
    """Returns the mesh of the current Keras distribution, if there is one."""
    distribution = keras.distribution.distribution()
    return None if distribution is None else compat.get_backend_mesh(distribution)


def put_on_keras_mesh(x: jax.Array) -> jax.Array:
    """Puts ``x`` on Keras's mesh, unless JAX has a current mesh or ``x`` is already on one."""
    if (mesh := get_keras_mesh()) is None or not resolve_mesh(x).empty:
        return x
    if isinstance(x, jax.core.Tracer):
        unconstrained = jax.P(*[jax.P.UNCONSTRAINED] * x.ndim)
        return jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, unconstrained))
    return jax.device_put(x, jax.NamedSharding(mesh, jax.P()))

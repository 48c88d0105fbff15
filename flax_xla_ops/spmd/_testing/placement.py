"""Moves arrays between a mesh and one device, in one process or several."""

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike


def get_array_mesh(x: ArrayLike) -> Mesh | None:
    """Returns the concrete mesh that ``x`` is sharded over, if there is one."""
    mesh = getattr(getattr(x, "sharding", None), "mesh", None)
    return mesh if isinstance(mesh, Mesh) else None


def move_to_mesh(x: ArrayLike, mesh: Mesh) -> ArrayLike:
    """Returns ``x`` on ``mesh``. It keeps its spec, since Explicit axes are part of its type."""
    if not isinstance(x, jax.Array) or not x.committed:
        return x
    source = get_array_mesh(x)
    if source is not None and source.size == mesh.size:
        return x
    spec = jax.P()
    if isinstance(x.sharding, jax.NamedSharding) and x.sharding.mesh.axis_names == mesh.axis_names:
        spec = x.sharding.spec
    local, target = make_addressable(x), jax.NamedSharding(mesh, spec)
    with jax.set_mesh(mesh):
        if target.is_fully_addressable:
            return jax.device_put(local, target)
        return jax.make_array_from_process_local_data(target, np.asarray(local), x.shape)


def make_addressable(x: jax.Array) -> jax.Array:
    """Returns ``x``, gathered if this process cannot read all of it."""
    mesh = get_array_mesh(x)
    if x.is_fully_addressable or mesh is None:
        return x
    with jax.set_mesh(mesh):
        return jax.jit(_identity, out_shardings=jax.P())(x).addressable_data(0)


def _identity(x: jax.Array) -> jax.Array:
    return x

"""Where batches and a model's state lie on the mesh in force."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from flax_xla_ops.models._partitioning import batch_axes, batch_spec, mesh_axis_size, param_specs
from flax_xla_ops.training._run_dir.names import by_name, map_named


class Feeder:
    """Puts batches of ``size`` on the devices. This process supplies only ``rows`` of each."""

    def __init__(self, size: int) -> None:
        mesh = jax.sharding.get_mesh()
        self.size, self._sharding = size, jax.NamedSharding(mesh, batch_spec(mesh))
        parts = self._sharding.addressable_devices_indices_map((size,)).values()
        held = [range(size)[part[0]] for part in parts if part]
        self.rows = slice(min(rows.start for rows in held), max(rows.stop for rows in held))

    def __call__(self, batch: Sequence[np.ndarray]) -> list[jax.Array]:
        return list(map(self._placed, batch))

    def _placed(self, x: np.ndarray) -> jax.Array:
        def part(index: Any) -> np.ndarray:
            rows = range(self.size)[index[0]]
            return x[rows.start - self.rows.start : rows.stop - self.rows.start]

        return jax.make_array_from_callback((self.size, *x.shape[1:]), self._sharding, part)


def batch_ways() -> int:
    """How many ways the mesh splits a batch."""
    mesh = jax.sharding.get_mesh()
    return mesh_axis_size(mesh, *batch_axes(mesh))


def shardings_for(model: nnx.Module, state: Any) -> Any:
    """What shares a parameter's name and shape, as Adam's moments do, lies as that parameter."""
    mesh = jax.sharding.get_mesh()
    params, specs = by_name(nnx.state(model, nnx.Param)), by_name(param_specs(model, mesh))

    def sharding(name: str, x: Any) -> jax.NamedSharding:
        parts = name.split(".")
        tails = (".".join(parts[i:]) for i in range(len(parts)))
        alike = (specs[t] for t in tails if t in params and params[t].shape == np.shape(x))
        return jax.NamedSharding(mesh, next(alike, jax.P()))

    return map_named(sharding, state)

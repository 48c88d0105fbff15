"""The training mesh, and how batches and the training state are sharded over it."""

from collections.abc import Sequence

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from flax_xla_ops._core.types import PyTree
from flax_xla_ops.models._partitioning import batch_axes, batch_spec, mesh_axis_size, param_specs
from flax_xla_ops.spmd._mesh import format_mesh, make_mesh
from flax_xla_ops.training._run_dir.leaf_names import flatten_with_names, map_with_names
from flax_xla_ops.training.options import Options


def default_mesh() -> Mesh:
    """Returns the current mesh, or else a data-parallel mesh of every device."""
    current = jax.sharding.get_mesh()
    return make_mesh(data=-1) if current.empty else current


def check_mesh(mesh: Mesh, options: Options) -> None:
    """Raises unless the mesh has Auto axes, and splits each microbatch evenly."""
    if mesh.explicit_axes:
        raise ValueError(
            f"The mesh axes {mesh.explicit_axes} are Explicit. Use spmd.make_mesh's Auto ones."
        )
    if options.batch_size % (multiple := count_batch_shards(mesh) * options.accumulate):
        detail = f" in {options.accumulate} microbatches" if options.accumulate > 1 else ""
        raise ValueError(
            f"batch_size is {options.batch_size}, which the mesh {format_mesh(mesh.shape)} cannot "
            f"split evenly{detail}. Pass a multiple of {multiple}."
        )


def count_batch_shards(mesh: Mesh) -> int:
    return mesh_axis_size(mesh, *batch_axes(mesh))


class BatchSharder:
    """Turns this process's rows of a batch into global arrays on the current mesh.

    Attributes:
        local_rows: The rows of each batch that this process must supply.
    """

    def __init__(self, batch_size: int) -> None:
        mesh = jax.sharding.get_mesh()
        self._batch_size = batch_size
        self._sharding = jax.NamedSharding(mesh, batch_spec(mesh))
        indices = self._sharding.addressable_devices_indices_map((batch_size,)).values()
        shards = [range(batch_size)[index[0]] for index in indices if index]
        self.local_rows = slice(min(s.start for s in shards), max(s.stop for s in shards))

    def __call__(self, batch: Sequence[np.ndarray]) -> list[jax.Array]:
        return [self._to_global(x) for x in batch]

    def _to_global(self, x: np.ndarray) -> jax.Array:
        def get_shard(index: tuple[slice, ...] | None) -> np.ndarray:
            assert index is not None
            rows, offset = range(self._batch_size)[index[0]], self.local_rows.start
            return x[rows.start - offset : rows.stop - offset]

        shape = (self._batch_size, *x.shape[1:])
        return jax.make_array_from_callback(shape, self._sharding, get_shard)


def infer_state_shardings(model: nnx.Module, state: PyTree) -> PyTree:
    """Returns a sharding on the current mesh for each leaf of ``state``.

    A leaf that has a parameter's shape and ends with its name, as Adam's moments do, is sharded
    like that parameter. Every other leaf is replicated.
    """
    mesh = jax.sharding.get_mesh()
    params = flatten_with_names(nnx.state(model, nnx.Param))
    specs = flatten_with_names(param_specs(model, mesh))

    def infer_sharding(name: str, x: jax.ShapeDtypeStruct) -> jax.NamedSharding:
        keys = name.split(".")
        suffixes = (".".join(keys[i:]) for i in range(len(keys)))
        matches = (specs[s] for s in suffixes if s in params and params[s].shape == x.shape)
        return jax.NamedSharding(mesh, next(matches, jax.P()))

    return map_with_names(infer_sharding, state)

"""Column-parallel and row-parallel matmuls, the two halves of a tensor-parallel MLP.

Both work with no mesh, on full arrays under a mesh, and in per-shard code over ``axes``. In
per-shard code, their parameters may be replicated or already sharded.
"""

from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.lax import PrecisionLike
from jax.sharding import AbstractMesh
from jax.typing import DTypeLike

from flax_xla_ops._core.dtypes import is_low_precision
from flax_xla_ops._core.manual_axes import axis_size, bound_mesh_axes, varying_axes
from flax_xla_ops._core.meshes import resolve_mesh
from flax_xla_ops._core.specs import check_mesh_axes, count_shards
from flax_xla_ops._layers.linear import MatmulFn
from flax_xla_ops._layers.random_keys import find_mask_axes
from flax_xla_ops.ops._sums import add_bias
from flax_xla_ops.spmd._collectives.collectives import all_reduce
from flax_xla_ops.spmd._shards.conversions import full_to_shard, shard_to_full
from flax_xla_ops.spmd._shards.per_shard import per_shard
from flax_xla_ops.spmd._shards.replicas import slice_local_shard

# The kernel's dimensions. A row-parallel layer shards the first, a column-parallel one the second.
ROWS, COLUMNS = 0, 1


@dataclass(frozen=True)
class Matmul:
    """Computes ``x @ kernel`` with a layer's options."""

    dot_general: MatmulFn
    precision: PrecisionLike = None
    preferred_element_type: DTypeLike | None = None

    def __call__(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        dimension_numbers = (((x.ndim - 1,), (0,)), ((), ()))
        return self.dot_general(
            x,
            kernel,
            dimension_numbers,
            precision=self.precision,
            preferred_element_type=self.preferred_element_type,
        )


def column_parallel_matmul(
    matmul: Matmul, x: jax.Array, kernel: jax.Array, bias: jax.Array | None, axes: tuple[str, ...]
) -> jax.Array:
    """Returns ``matmul(x, kernel) + bias``, with the output's features split over ``axes``.

    In per-shard code over ``axes``, the result holds only this device's features.
    """

    def local(x: jax.Array, kernel: jax.Array, bias: jax.Array | None) -> jax.Array:
        if conflicts := varying_axes(x).intersection(axes):
            raise ValueError(
                f"The input varies over {sorted(conflicts)}, along which this layer splits its "
                "output features. Gather it with spmd.all_gather, or use another axis_name."
            )
        return add_bias(matmul(x, _to_local(kernel, axes, COLUMNS)), _to_local(bias, axes, 0))

    mesh = _resolve_and_check_mesh(x, kernel, COLUMNS, axes)
    if mesh.empty:
        return add_bias(matmul(x, kernel), bias)
    if set(axes) <= set(bound_mesh_axes(mesh)):
        return local(x, kernel, bias)
    specs = (jax.P(), jax.P(None, axes), jax.P(axes))
    with jax.sharding.use_abstract_mesh(mesh):
        shards = full_to_shard((x, kernel, bias), specs, axis_names=axes)
        return shard_to_full(per_shard(local)(*shards), _make_feature_spec(x, axes))


def row_parallel_matmul(
    matmul: Matmul, x: jax.Array, kernel: jax.Array, bias: jax.Array | None, axes: tuple[str, ...]
) -> jax.Array:
    """Returns ``matmul(x, kernel) + bias``, with the input's features split over ``axes``.

    The sum over the devices is in at least float32, and the bias is added once, after it.
    """
    dtype = matmul.preferred_element_type or x.dtype
    partial_matmul = matmul
    if is_low_precision(dtype):
        partial_matmul = replace(matmul, preferred_element_type="float32")

    def local(x: jax.Array, kernel: jax.Array) -> jax.Array:
        kernel = _to_local(kernel, axes, ROWS)
        if x.shape[-1] != kernel.shape[0] and not _is_sharded(x, axes):
            x = slice_local_shard(x, axes, x.ndim - 1)
        return all_reduce(partial_matmul(x, kernel), axes).astype(dtype)

    mesh = _resolve_and_check_mesh(x, kernel, ROWS, axes)
    if mesh.empty:
        return add_bias(matmul(x, kernel), bias)
    if set(axes) <= set(bound_mesh_axes(mesh)):
        return add_bias(local(x, kernel), bias)
    specs = (_make_feature_spec(x, axes), jax.P(axes))
    with jax.sharding.use_abstract_mesh(mesh):
        shards = full_to_shard((x, kernel), specs, axis_names=axes)
        return add_bias(shard_to_full(per_shard(local)(*shards), jax.P()), bias)


def make_param_specs(dim: int, axes: tuple[str, ...], stacked_dims: int = 0) -> dict[str, jax.P]:
    """Returns the specs of a layer's sharded parameters, by name.

    Args:
        dim: The kernel's sharded dimension, ``ROWS`` or ``COLUMNS``.
        axes: The mesh axes that split it.
        stacked_dims: How many leading dimensions ``vmap`` or ``scan`` has given the parameters.
    """
    stacked = [None] * stacked_dims
    if dim == ROWS:
        return {"kernel": jax.P(*stacked, axes)}
    return {"kernel": jax.P(*stacked, None, axes), "bias": jax.P(*stacked, axes)}


def infer_full_in_features(x: jax.Array, axes: tuple[str, ...]) -> int:
    """Returns how many features a row-parallel layer's input has on all devices together."""
    varying = tuple(axis for axis in axes if axis in find_mask_axes(x))
    return x.shape[-1] * axis_size(varying)


def check_even_split(features: int, axes: tuple[str, ...], mesh: AbstractMesh) -> None:
    """Raises unless ``mesh`` has ``axes``, and they split ``features`` evenly."""
    check_mesh_axes("axis_name", axes[0] if len(axes) == 1 else axes, axes, mesh)
    if features % (num_shards := count_shards(mesh, axes)):
        raise ValueError(
            f"This layer's {features} features split unevenly over the {num_shards} devices along "
            f"{axes}. Give it a multiple of {num_shards}."
        )


def _resolve_and_check_mesh(
    x: jax.Array, kernel: jax.Array, dim: int, axes: tuple[str, ...]
) -> AbstractMesh:
    mesh = resolve_mesh(x, kernel)
    if not mesh.empty and not _is_sharded(kernel, axes):
        check_even_split(kernel.shape[dim], axes, mesh)
    return mesh


def _is_sharded(x: jax.Array, axes: tuple[str, ...]) -> bool:
    return not varying_axes(x).isdisjoint(axes)


def _to_local(param: jax.Array | None, axes: tuple[str, ...], dim: int) -> Any:
    """Returns this device's slice of ``param``, unless it is already sharded."""
    if param is None or _is_sharded(param, axes):
        return param
    return slice_local_shard(param, axes, dim)


def _make_feature_spec(x: jax.Array, axes: tuple[str, ...]) -> jax.P:
    return jax.P(*[None] * (x.ndim - 1), axes)

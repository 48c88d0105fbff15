"""The two halves of a tensor-parallel matrix product."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax

from flax_xla_ops._core.dtypes import add_bias, is_low_precision
from flax_xla_ops._core.manual_axes import taken_axes, varying_axes
from flax_xla_ops._core.meshes import resolve_mesh
from flax_xla_ops._core.specs import check_mesh_axes, count_shards
from flax_xla_ops.spmd._collectives.collectives import all_reduce
from flax_xla_ops.spmd._shards.conversions import full_to_shard, shard_to_full
from flax_xla_ops.spmd._shards.per_shard import per_shard
from flax_xla_ops.spmd._shards.replicas import slice_local_shard


@dataclass(frozen=True)
class Matmul:
    """``x @ kernel``, with a layer's options."""

    dot_general: Callable[..., jax.Array]
    precision: Any = None
    dtype: Any = None

    def __call__(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        numbers = (((x.ndim - 1,), (0,)), ((), ()))
        return self.dot_general(
            x, kernel, numbers, precision=self.precision, preferred_element_type=self.dtype
        )


def column_parallel_matmul(
    product: Matmul, x: Any, kernel: Any, bias: Any, axes: tuple[str, ...]
) -> Any:
    """``product(x, kernel) + bias``, with the output's features split over ``axes``.

    In per-shard code over ``axes`` the result is this device's features, and the parameters may
    be whole or split already.
    """

    def local(x: jax.Array, kernel: jax.Array, bias: jax.Array | None) -> jax.Array:
        if differing := varying_axes(x).intersection(axes):
            raise ValueError(
                f"The input differs along {sorted(differing)}, over which this layer splits its "
                "output features. Gather it with spmd.all_gather, or use another axis_name."
            )
        return add_bias(product(x, _own(kernel, axes, 1)), _own(bias, axes, 0))

    mesh = _checked_mesh(x, kernel, 1, axes)
    if mesh.empty:
        return add_bias(product(x, kernel), bias)
    if set(axes) <= set(taken_axes(mesh)):
        return local(x, kernel, bias)
    specs = (jax.P(), jax.P(None, axes), jax.P(axes))
    with jax.sharding.use_abstract_mesh(mesh):
        parts = full_to_shard((x, kernel, bias), specs, axis_names=axes)
        return shard_to_full(per_shard(local)(*parts), _last(x, axes))


def row_parallel_matmul(
    product: Matmul, x: Any, kernel: Any, bias: Any, axes: tuple[str, ...]
) -> Any:
    """``product(x, kernel) + bias``, with the input's features split over ``axes``.

    The sum over the devices is in float32 or wider, and the bias is added once, after it.
    """
    dtype = product.dtype or x.dtype
    wide = replace(product, dtype="float32") if is_low_precision(dtype) else product

    def local(x: jax.Array, kernel: jax.Array) -> jax.Array:
        kernel = _own(kernel, axes, 0)
        if x.shape[-1] != kernel.shape[0] and varying_axes(x).isdisjoint(axes):
            x = slice_local_shard(x, axes, x.ndim - 1)
        return all_reduce(wide(x, kernel), axes).astype(dtype)

    mesh = _checked_mesh(x, kernel, 0, axes)
    if mesh.empty:
        return add_bias(product(x, kernel), bias)
    if set(axes) <= set(taken_axes(mesh)):
        return add_bias(local(x, kernel), bias)
    with jax.sharding.use_abstract_mesh(mesh):
        parts = full_to_shard((x, kernel), (_last(x, axes), jax.P(axes)), axis_names=axes)
        return add_bias(shard_to_full(per_shard(local)(*parts), jax.P()), bias)


def check_splits(features: int, axes: tuple[str, ...], mesh: Any) -> None:
    check_mesh_axes("axis_name", axes[0] if len(axes) == 1 else axes, axes, mesh)
    if features % (ways := count_shards(mesh, axes)):
        raise ValueError(
            f"This layer's {features} features split unevenly over the {ways} devices along "
            f"{axes}. Give it a multiple of {ways}."
        )


def _checked_mesh(x: Any, kernel: jax.Array, dim: int, axes: tuple[str, ...]) -> Any:
    mesh = resolve_mesh(x, kernel)
    if not mesh.empty and not _is_split(kernel, axes):
        check_splits(kernel.shape[dim], axes, mesh)
    return mesh


def _is_split(parameter: jax.Array, axes: tuple[str, ...]) -> bool:
    return not varying_axes(parameter).isdisjoint(axes)


def _own(parameter: Any, axes: tuple[str, ...], dim: int) -> Any:
    if parameter is None or _is_split(parameter, axes):
        return parameter
    return slice_local_shard(parameter, axes, dim)


def _last(x: jax.Array, axes: tuple[str, ...]) -> jax.P:
    return jax.P(*[None] * (x.ndim - 1), axes)

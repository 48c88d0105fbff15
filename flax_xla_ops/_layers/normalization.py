"""Batch and layer normalisation that, on shards, give the whole array's result.

Each takes ``count``, the whole array's features, and arrays with a value for each feature. Those
may be whole, or split as the features of ``x`` are.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from flax_xla_ops import ops
from flax_xla_ops._core.arguments import canonicalize_axes
from flax_xla_ops._core.manual_axes import axis_size, is_bound, to_axis_tuple, varying_axes
from flax_xla_ops.ops._normalization import normalize_with_stats
from flax_xla_ops.spmd._collectives.collectives import all_gather_padded
from flax_xla_ops.spmd._shards.context import ShardedDim, get_shard_context
from flax_xla_ops.spmd._shards.replicas import find_padded_dim, make_padding_mask, slice_local_shard


def batch_norm(
    x: jax.Array,
    mean: jax.Array,
    variance: jax.Array,
    scale: jax.Array | None,
    bias: jax.Array | None,
    *,
    count: int,
    axis: Any,
    mask: jax.Array | None,
    axis_name: Any,
    **options: Any,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """``ops.batch_norm``. The statistics come back whole or split, as the running ones are."""
    features = _Features.of(x, canonicalize_axes(x, axis), count)
    across = () if options.get("axis_index_groups") else _batch_axes(x, features)
    y, *found = ops.batch_norm(
        x,
        features.own(scale),
        features.own(bias),
        axis=axis,
        mask=_without_padding(x, features.dims, mask, _cuts_of(x)),
        axis_name=_with_axes(axis_name, across),
        **options,
    )
    return y, features.like(mean, found[0]), features.like(variance, found[1])


def batch_norm_inference(x: jax.Array, *arrays: Any, count: int, axis: Any, **options: Any) -> Any:
    """Normalises by a given mean, variance, scale and bias."""
    features = _Features.of(x, canonicalize_axes(x, axis), count)
    return normalize_with_stats(x, *map(features.own, arrays), features=features.dims, **options)


def layer_norm(
    x: jax.Array,
    scale: jax.Array | None,
    bias: jax.Array | None,
    *,
    count: int,
    mask: jax.Array | None,
    axis_name: Any,
    **options: Any,
) -> jax.Array:
    """``ops.layer_norm``, also over the mesh axes that split what it reduces."""
    if get_shard_context() is None:
        return ops.layer_norm(x, scale, bias, mask=mask, axis_name=axis_name, **options)
    reduced = canonicalize_axes(x, options["reduction_axes"], "reduction_axes")
    dims = canonicalize_axes(x, options["feature_axes"], "feature_axes")
    features = _Features.of(x, dims, count)
    sharded_dims = [
        sharded_dim
        for sharded_dim in _cuts_of(x)
        if sharded_dim.inner_dim_in(x) in {*reduced} - {*dims}
    ]
    across = (*_axes_of(sharded_dims), *(features.axes if {*dims} <= {*reduced} else ()))
    mask = _without_padding(x, dims, mask, sharded_dims)
    scale, bias = features.own(scale), features.own(bias)
    return ops.layer_norm(
        x, scale, bias, mask=mask, axis_name=_with_axes(axis_name, across), **options
    )


@dataclass(frozen=True)
class _Features:
    """The features of a local array, and the mesh axes that split them."""

    dims: tuple[int, ...]
    local: int
    axes: tuple[str, ...]

    @classmethod
    def of(cls, x: jax.Array, dims: tuple[int, ...], count: int) -> "_Features":
        """Finds which of the axes that ``x`` varies over leave it its share of ``count``."""
        local = math.prod(x.shape[dim] for dim in dims)
        if local == count:
            return cls(dims, local, ())
        for axes in _may_split(x, dims):
            if local * axis_size(axes) == count:
                return cls(dims, local, axes)
        raise ValueError(
            f"x has shape {x.shape}, with {local} features along axes {dims}, but "
            f"num_features is {count}. Change num_features or axis to match."
        )

    def own(self, values: jax.Array | None) -> Any:
        if values is None or not self.axes or values.size == self.local:
            return values
        return slice_local_shard(values, self.axes, 0)

    def like(self, kept: jax.Array, values: jax.Array) -> jax.Array:
        """The inverse of ``own``, for the ``values`` that will update ``kept``."""
        return values if kept.size == self.local else all_gather_padded(values, self.axes, 0)


def infer_full_feature_shape(x: jax.Array, dims: tuple[int, ...]) -> tuple[int, ...]:
    """The whole array's sizes along ``dims``, for a layer that is given no ``count``."""
    axes = next(iter(_may_split(x, dims)), ())
    return tuple(x.shape[dim] * axis_size(axes) for dim in dims)


def _may_split(x: jax.Array, dims: tuple[int, ...]) -> list[tuple[str, ...]]:
    """The axes that may split the features, likeliest first."""
    if (context := get_shard_context()) is None or len(dims) != 1:
        return []
    sharded_dims = _cuts_of(x)
    along = [
        sharded_dim
        for sharded_dim in sharded_dims
        if sharded_dim.fits(x) and sharded_dim.dim in dims
    ]
    of_batch = _axes_of(
        sharded_dim
        for sharded_dim in sharded_dims
        if sharded_dim.fits(x) or sharded_dim.dim < max(sharded_dim.rank - 1, 1)
    )
    return [
        *(sharded_dim.axes for sharded_dim in along),
        context.ordered(varying_axes(x).difference(of_batch)),
    ]


def _cuts_of(x: jax.Array) -> list[ShardedDim]:
    context = get_shard_context()
    return context.sharded_dims_over(varying_axes(x)) if context else []


def _axes_of(sharded_dims: Iterable[ShardedDim]) -> tuple[str, ...]:
    return tuple(axis for sharded_dim in sharded_dims for axis in sharded_dim.axes)


def _with_axes(axis_name: Any, more: Collection[str]) -> tuple[Any, ...] | None:
    own = () if axis_name is None else to_axis_tuple(axis_name)
    if (context := get_shard_context()) and context.mesh.empty:  # one shard holds everything
        own = tuple(filter(is_bound, own))
    return tuple(dict.fromkeys((*own, *more))) or None


def _batch_axes(x: jax.Array, features: _Features) -> tuple[str, ...]:
    """The mesh axes over which the rest of the batch lies."""
    if (context := get_shard_context()) is None:
        return ()
    axes = (context.manual & varying_axes(x)).difference(features.axes)
    if context.batch_axes is not None:
        return context.ordered(axes.intersection(context.batch_axes))
    known = [sharded_dim for sharded_dim in _cuts_of(x) if sharded_dim.fits(x)]
    of_features = {
        *_axes_of(sharded_dim for sharded_dim in known if sharded_dim.dim in features.dims)
    }
    of_batch = _axes_of(
        sharded_dim for sharded_dim in known if sharded_dim.dim not in features.dims
    )
    return context.ordered(axes - of_features.difference(of_batch))


def _without_padding(
    x: jax.Array, features: Collection[int], given: Any, sharded_dims: Collection[ShardedDim]
) -> jax.Array | None:
    """The ``given`` mask, further limited to the positions of ``x`` that are not padding."""
    mask = given
    for axes in dict.fromkeys(
        sharded_dim.axes for sharded_dim in sharded_dims if sharded_dim.padding
    ):
        alike = (
            sharded_dim
            for sharded_dim in sharded_dims
            if sharded_dim.axes == axes and sharded_dim.dim < x.ndim
        )
        dims = {
            sharded_dim.dim
            for sharded_dim in alike
            if x.shape[sharded_dim.dim] == sharded_dim.local
        }.difference(features)
        if len(dims) == 1:
            (dim,) = dims
            sharded_dim = find_padded_dim(axes, x.shape, dim)
            mask = mask if sharded_dim is None else _masking(sharded_dim, x, dim, mask)
        elif given is None:
            raise ValueError(
                f"The split over {axes} was padded, but it cannot be told which positions of "
                f"shape {x.shape} are padding. Keep the rows in their dimension, or pass a mask "
                "built from spmd.valid_mask."
            )
    return mask


def _masking(sharded_dim: ShardedDim, x: jax.Array, dim: int, mask: jax.Array | None) -> jax.Array:
    real = lax.expand_dims(
        make_padding_mask(sharded_dim), [other for other in range(x.ndim) if other != dim]
    )
    return real if mask is None else jnp.logical_and(mask, real)

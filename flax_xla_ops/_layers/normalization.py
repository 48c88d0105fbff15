"""Batch and layer normalisation that give the full array's result in per-shard code too.

Each function takes the full array's ``num_features``, and some arrays with one value for each
feature. Those may be replicated, or sharded as the features of ``x`` are.
"""

import math
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from flax_xla_ops import ops
from flax_xla_ops._core.arguments import canonicalize_axes
from flax_xla_ops._core.manual_axes import axis_size, is_bound, to_axis_tuple, varying_axes
from flax_xla_ops._core.types import BoundAxes, Shape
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
    num_features: int,
    axis: int,
    mask: jax.Array | None,
    axis_name: Hashable | None,
    **options: Any,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Runs ``ops.batch_norm``, also over the mesh axes that split the batch.

    Returns:
        The output, and the batch's mean and variance. Those two are sharded or replicated like the
        running ``mean`` and ``variance``, whose values are not read.
    """
    features = _find_feature_sharding(x, canonicalize_axes(x, axis), num_features)
    batch_axes = () if options.get("axis_index_groups") else _find_batch_axes(x, features)
    y, batch_mean, batch_variance = ops.batch_norm(
        x,
        features.to_local(scale),
        features.to_local(bias),
        axis=axis,
        mask=_mask_padding(x, features.dims, mask, _get_sharded_dims(x)),
        axis_name=_merge_axis_names(axis_name, batch_axes),
        **options,
    )
    return y, features.gather_like(batch_mean, mean), features.gather_like(batch_variance, variance)


def batch_norm_inference(
    x: jax.Array, *per_feature: jax.Array | None, num_features: int, axis: int, **options: Any
) -> jax.Array:
    """Normalises ``x`` with the arrays in ``per_feature``: ``mean, variance, scale, bias``."""
    features = _find_feature_sharding(x, canonicalize_axes(x, axis), num_features)
    local = map(features.to_local, per_feature)
    return normalize_with_stats(x, *local, features=features.dims, **options)


def update_running_average(running: jax.Array, current: jax.Array, momentum: float) -> jax.Array:
    """Returns the next value of a statistic's exponential moving average."""
    return momentum * running + (1 - momentum) * current.reshape(running.shape)


def layer_norm(
    x: jax.Array,
    scale: jax.Array | None,
    bias: jax.Array | None,
    *,
    num_features: int,
    mask: jax.Array | None,
    axis_name: Hashable | None,
    **options: Any,
) -> jax.Array:
    """Runs ``ops.layer_norm``, also over the mesh axes that split the reduced dimensions."""
    if get_shard_context() is None:
        return ops.layer_norm(x, scale, bias, mask=mask, axis_name=axis_name, **options)
    reduced_dims = set(canonicalize_axes(x, options["reduction_axes"], "reduction_axes"))
    feature_dims = canonicalize_axes(x, options["feature_axes"], "feature_axes")
    features = _find_feature_sharding(x, feature_dims, num_features)

    other_dims = reduced_dims.difference(feature_dims)
    sharded_dims = [d for d in _get_sharded_dims(x) if d.find_non_batch_in(x) in other_dims]
    reduced_axes = _collect_axes(sharded_dims)
    if reduced_dims.issuperset(feature_dims):
        reduced_axes += features.axes
    mask = _mask_padding(x, feature_dims, mask, sharded_dims)
    return ops.layer_norm(
        x,
        features.to_local(scale),
        features.to_local(bias),
        mask=mask,
        axis_name=_merge_axis_names(axis_name, reduced_axes),
        **options,
    )


def infer_full_feature_shape(x: jax.Array, dims: tuple[int, ...]) -> Shape:
    """Guesses the full array's sizes along ``dims``, for a layer that has no ``num_features``."""
    axes = next(iter(_list_candidate_feature_axes(x, dims)), ())
    return tuple(x.shape[dim] * axis_size(axes) for dim in dims)


@dataclass(frozen=True)
class _FeatureSharding:
    """The feature dimensions of a local array, and the mesh axes that split them."""

    dims: tuple[int, ...]
    local_count: int
    axes: tuple[str, ...]

    def to_local(self, values: jax.Array | None) -> Any:
        """Returns this device's slice of per-feature ``values``, unless they are already local."""
        if values is None or not self.axes or values.size == self.local_count:
            return values
        return slice_local_shard(values, self.axes, 0)

    def gather_like(self, values: jax.Array, target: jax.Array) -> jax.Array:
        """Gathers local per-feature ``values`` if ``target`` holds all the features."""
        if target.size == self.local_count:
            return values
        return all_gather_padded(values, self.axes, 0)


def _find_feature_sharding(
    x: jax.Array, dims: tuple[int, ...], num_features: int
) -> _FeatureSharding:
    """Finds the mesh axes that split ``num_features`` features into as many as ``x`` has."""
    local_count = math.prod(x.shape[dim] for dim in dims)
    if local_count == num_features:
        return _FeatureSharding(dims, local_count, ())
    for axes in _list_candidate_feature_axes(x, dims):
        if local_count * axis_size(axes) == num_features:
            return _FeatureSharding(dims, local_count, axes)
    raise ValueError(
        f"x has shape {x.shape}, with {local_count} features along axes {dims}, but "
        f"num_features is {num_features}. Change num_features or axis to match."
    )


def _list_candidate_feature_axes(x: jax.Array, dims: tuple[int, ...]) -> list[tuple[str, ...]]:
    """Returns the groups of mesh axes that may split the features, likeliest first."""
    if (context := get_shard_context()) is None or len(dims) != 1:
        return []
    sharded_dims = _get_sharded_dims(x)
    from_inputs = [d.axes for d in sharded_dims if d.is_present_in(x) and d.dim in dims]
    # Otherwise an earlier layer split them, as a column-parallel one does. That leaves the axes
    # that split neither a known dimension of x nor a batch or spatial dimension of an input.
    excluded = _collect_axes(
        d for d in sharded_dims if d.is_present_in(x) or d.dim < max(d.rank - 1, 1)
    )
    return [*from_inputs, context.sort_axes(varying_axes(x).difference(excluded))]


def _find_batch_axes(x: jax.Array, features: _FeatureSharding) -> tuple[str, ...]:
    """Returns the mesh axes that the batch statistics of ``x`` are reduced over."""
    if (context := get_shard_context()) is None:
        return ()
    axes = (context.manual & varying_axes(x)).difference(features.axes)
    if context.batch_axes is not None:
        return context.sort_axes(axes.intersection(context.batch_axes))
    known_dims = [d for d in _get_sharded_dims(x) if d.is_present_in(x)]
    feature_axes = set(_collect_axes(d for d in known_dims if d.dim in features.dims))
    other_axes = set(_collect_axes(d for d in known_dims if d.dim not in features.dims))
    return context.sort_axes(axes - (feature_axes - other_axes))


def _mask_padding(
    x: jax.Array,
    feature_dims: Collection[int],
    user_mask: jax.Array | None,
    sharded_dims: Collection[ShardedDim],
) -> jax.Array | None:
    """Returns ``user_mask``, further restricted to the positions of ``x`` that are not padding."""
    mask = user_mask
    for axes in dict.fromkeys(d.axes for d in sharded_dims if d.padding):
        candidates = {
            d.dim
            for d in sharded_dims
            if d.axes == axes and d.dim < x.ndim and x.shape[d.dim] == d.local
        }.difference(feature_dims)
        if len(candidates) == 1:
            (dim,) = candidates
            if (padded := find_padded_dim(axes, x.shape, dim)) is not None:
                other_dims = [other for other in range(x.ndim) if other != dim]
                valid = lax.expand_dims(make_padding_mask(padded), other_dims)
                mask = valid if mask is None else jnp.logical_and(mask, valid)
        elif user_mask is None:
            raise ValueError(
                f"The split over {axes} was padded, but it is unclear which positions of "
                f"shape {x.shape} are padding. Keep the rows in their dimension, or pass a mask "
                "built from spmd.valid_mask."
            )
    return mask


def _merge_axis_names(axis_name: Hashable | None, mesh_axes: Collection[str]) -> BoundAxes | None:
    """Returns the layer's own ``axis_name`` followed by ``mesh_axes``, without duplicates."""
    names = () if axis_name is None else to_axis_tuple(axis_name)
    if (context := get_shard_context()) and context.mesh.empty:
        # With no mesh, one shard holds everything and only vmap's axes exist.
        names = tuple(filter(is_bound, names))
    return tuple(dict.fromkeys((*names, *mesh_axes))) or None


def _get_sharded_dims(x: jax.Array) -> list[ShardedDim]:
    """Returns the inputs' dimensions that are sharded over an axis that ``x`` varies over."""
    context = get_shard_context()
    return context.sharded_dims_over(varying_axes(x)) if context else []


def _collect_axes(sharded_dims: Iterable[ShardedDim]) -> tuple[str, ...]:
    return tuple(axis for d in sharded_dims for axis in d.axes)

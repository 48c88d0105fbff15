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
from flax_xla_ops._core.mesh import varying_axes
from flax_xla_ops._core.region import Cut, as_names, current_region, is_bound, ways
from flax_xla_ops.ops.normalization import feature_dims, normalize_by
from flax_xla_ops.spmd.collectives import gathered
from flax_xla_ops.spmd.replicas import own_part, padded_cut, real_rows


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
    features = _Features.of(x, feature_dims(x, axis), count)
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


def by_running_average(x: jax.Array, *arrays: Any, count: int, axis: Any, **options: Any) -> Any:
    """Normalises by a given mean, variance, scale and bias."""
    features = _Features.of(x, feature_dims(x, axis), count)
    return normalize_by(x, *map(features.own, arrays), features=features.dims, **options)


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
    if current_region() is None:
        return ops.layer_norm(x, scale, bias, mask=mask, axis_name=axis_name, **options)
    reduced = feature_dims(x, options["reduction_axes"], "reduction_axes")
    dims = feature_dims(x, options["feature_axes"], "feature_axes")
    features = _Features.of(x, dims, count)
    cuts = [cut for cut in _cuts_of(x) if cut.inner_dim_in(x) in {*reduced} - {*dims}]
    across = (*_axes_of(cuts), *(features.axes if {*dims} <= {*reduced} else ()))
    mask = _without_padding(x, dims, mask, cuts)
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
            if local * ways(axes) == count:
                return cls(dims, local, axes)
        raise ValueError(
            f"x has shape {x.shape}, with {local} features along axes {dims}, but "
            f"num_features is {count}. Change num_features or axis to match."
        )

    def own(self, values: jax.Array | None) -> Any:
        if values is None or not self.axes or values.size == self.local:
            return values
        return own_part(values, self.axes, 0)

    def like(self, kept: jax.Array, values: jax.Array) -> jax.Array:
        """The inverse of ``own``, for the ``values`` that will update ``kept``."""
        return values if kept.size == self.local else gathered(values, self.axes, 0)


def whole_features(x: jax.Array, dims: tuple[int, ...]) -> tuple[int, ...]:
    """The whole array's sizes along ``dims``, for a layer that is given no ``count``."""
    axes = next(iter(_may_split(x, dims)), ())
    return tuple(x.shape[dim] * ways(axes) for dim in dims)


def _may_split(x: jax.Array, dims: tuple[int, ...]) -> list[tuple[str, ...]]:
    """The axes that may split the features, likeliest first."""
    if (region := current_region()) is None or len(dims) != 1:
        return []
    cuts = _cuts_of(x)
    along = [cut for cut in cuts if cut.fits(x) and cut.dim in dims]
    of_batch = _axes_of(cut for cut in cuts if cut.fits(x) or cut.dim < max(cut.rank - 1, 1))
    return [*(cut.axes for cut in along), region.ordered(varying_axes(x).difference(of_batch))]


def _cuts_of(x: jax.Array) -> list[Cut]:
    region = current_region()
    return region.cuts_over(varying_axes(x)) if region else []


def _axes_of(cuts: Iterable[Cut]) -> tuple[str, ...]:
    return tuple(axis for cut in cuts for axis in cut.axes)


def _with_axes(axis_name: Any, more: Collection[str]) -> tuple[Any, ...] | None:
    own = () if axis_name is None else as_names(axis_name)
    if (region := current_region()) and region.mesh.empty:  # one shard holds everything
        own = tuple(filter(is_bound, own))
    return tuple(dict.fromkeys((*own, *more))) or None


def _batch_axes(x: jax.Array, features: _Features) -> tuple[str, ...]:
    """The mesh axes over which the rest of the batch lies."""
    if (region := current_region()) is None:
        return ()
    axes = (region.manual & varying_axes(x)).difference(features.axes)
    if region.batch_axes is not None:
        return region.ordered(axes.intersection(region.batch_axes))
    known = [cut for cut in _cuts_of(x) if cut.fits(x)]
    of_features = {*_axes_of(cut for cut in known if cut.dim in features.dims)}
    of_batch = _axes_of(cut for cut in known if cut.dim not in features.dims)
    return region.ordered(axes - of_features.difference(of_batch))


def _without_padding(
    x: jax.Array, features: Collection[int], given: Any, cuts: Collection[Cut]
) -> jax.Array | None:
    """The ``given`` mask, further limited to the positions of ``x`` that are not padding."""
    mask = given
    for axes in dict.fromkeys(cut.axes for cut in cuts if cut.padding):
        alike = (cut for cut in cuts if cut.axes == axes and cut.dim < x.ndim)
        dims = {cut.dim for cut in alike if x.shape[cut.dim] == cut.local}.difference(features)
        if len(dims) == 1:
            (dim,) = dims
            cut = padded_cut(axes, x.shape, dim)
            mask = mask if cut is None else _masking(cut, x, dim, mask)
        elif given is None:
            raise ValueError(
                f"The split over {axes} was padded, but it cannot be told which positions of "
                f"shape {x.shape} are padding. Keep the rows in their dimension, or pass a mask "
                "built from spmd.valid_mask."
            )
    return mask


def _masking(cut: Cut, x: jax.Array, dim: int, mask: jax.Array | None) -> jax.Array:
    real = lax.expand_dims(real_rows(cut), [other for other in range(x.ndim) if other != dim])
    return real if mask is None else jnp.logical_and(mask, real)

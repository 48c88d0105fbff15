"""Batch and layer normalisation: the same statistics, over different dimensions."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from flax_xla_ops._core.arguments import canonicalize_axes, to_hashable
from flax_xla_ops._core.dtypes import upcast
from flax_xla_ops._core.manual_axes import cast_to_varying, to_axis_tuple
from flax_xla_ops._lowering.portable.fusion import prevent_cse, remat_jvp

Arrays = tuple[jax.Array, jax.Array, jax.Array]


def batch_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    axis_index_groups: Any = None,
    dtype: DTypeLike | None = None,
) -> Arrays:
    """Computes ``(x - mean) * rsqrt(variance + epsilon) * scale + bias``.

    The variance is that of the centred values, so a large mean cancels nothing. Sums
    are in float32 or wider. The backward pass keeps ``x``, in its own dtype, and a few
    values for each feature.

    Args:
        x: Any rank.
        scale: ``[features]``, or ``None`` for 1.
        bias: ``[features]``, or ``None`` for 0.
        axis: The features. Statistics are over every other dimension.
        epsilon: Keeps constant features finite.
        mask: Broadcasts to ``x``. Only true positions count in the statistics.
        axis_name: Also take statistics over these ``shard_map`` or ``vmap`` axes, each
            shard weighted by how many positions it counts.
        axis_index_groups: As in ``lax.psum``.
        dtype: The output's dtype. The default promotes ``x``, ``scale`` and ``bias``.

    Returns:
        The output, the mean and the biased variance.

    Examples:
        >>> y, mean, variance = ops.batch_norm(jnp.array([[9999.0], [10001.0]]), epsilon=0.0)
        >>> print(y.ravel(), mean, variance)
        [-1.  1.] [10000.] [1.]
    """
    features = canonicalize_axes(x, to_hashable(axis))
    dims = tuple(dim for dim in range(np.ndim(x)) if dim not in features)
    batch = _Batch(dims, *to_hashable((axis_name, axis_index_groups)))
    y, mean, variance = _checked(x, scale, bias, epsilon, mask, batch, features, dtype)
    return y, mean.ravel(), variance.ravel()


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    reduction_axes: int | Sequence[int] = -1,
    feature_axes: int | Sequence[int] = -1,
    epsilon: float = 1e-6,
    mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    axis_index_groups: Any = None,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """``batch_norm``'s output, with statistics over ``reduction_axes``.

    ``scale`` and ``bias`` lie along ``feature_axes``. The other arguments, the accuracy
    and what the backward pass keeps are as in ``batch_norm``.

    Examples:
        >>> print(ops.layer_norm(jnp.array([9999.0, 10001.0]), epsilon=0.0))
        [-1.  1.]
    """
    dims = canonicalize_axes(x, to_hashable(reduction_axes), "reduction_axes")
    features = canonicalize_axes(x, to_hashable(feature_axes), "feature_axes")
    batch = _Batch(dims, *to_hashable((axis_name, axis_index_groups)))
    return _checked(x, scale, bias, epsilon, mask, batch, features, dtype)[0]


def normalize_with_stats(
    x: jax.Array,
    mean: jax.Array,
    variance: jax.Array,
    scale: jax.Array | None,
    bias: jax.Array | None,
    *,
    features: tuple[int, ...],
    epsilon: float,
    dtype: DTypeLike | None,
) -> jax.Array:
    """``batch_norm``'s output for given statistics, which lie along ``features``."""
    shape = [size if dim in features else 1 for dim, size in enumerate(x.shape)]
    gain = lax.rsqrt(variance + epsilon)
    dtype = dtype or jnp.result_type(x, mean, gain, *(p for p in (scale, bias) if p is not None))
    y = (upcast(x) - mean.reshape(shape)) * (gain if scale is None else gain * scale).reshape(shape)
    return (y if bias is None else y + bias.reshape(shape)).astype(dtype)


@dataclass(frozen=True)
class _Batch:
    """The positions that statistics are taken over."""

    dims: tuple[int, ...]
    axis_name: Hashable | None
    axis_index_groups: Any

    def mean(self, x: jax.Array, mask: jax.Array | None) -> jax.Array:
        count: Any = math.prod(x.shape[dim] for dim in self.dims)
        if mask is not None:
            x, count = jnp.where(mask, x, 0), self._count(mask, x)
        return self._across(x.sum(self.dims, keepdims=True)) / self._across(count)

    def shares(self, parameter: jax.Array) -> bool:
        """Whether the positions behind each statistic have one value of ``parameter``."""
        return all(parameter.shape[dim] == 1 for dim in self.dims)

    def _count(self, mask: jax.Array, x: jax.Array) -> jax.Array:
        repeats = math.prod(x.shape[dim] for dim in self.dims if mask.shape[dim] == 1)
        return mask.sum(self.dims, "int32", keepdims=True).astype(x.real.dtype) * repeats

    def _across(self, x: Any) -> Any:
        if self.axis_name is None:
            return x
        if isinstance(x, jax.Array):
            x = cast_to_varying(x, to_axis_tuple(self.axis_name))
        return lax.psum(x, self.axis_name, axis_index_groups=self.axis_index_groups)


@partial(jax.jit, static_argnums=(5, 6, 7))
def _checked(
    x: jax.Array,
    scale: jax.Array | None,
    bias: jax.Array | None,
    epsilon: jax.Array,
    mask: jax.Array | None,
    batch: _Batch,
    features: tuple[int, ...],
    dtype: DTypeLike | None,
) -> Arrays:
    shape = tuple(size if dim in features else 1 for dim, size in enumerate(x.shape))
    given = {name: p for name, p in (("scale", scale), ("bias", bias)) if p is not None}
    for name, parameter in given.items():
        if parameter.size != math.prod(shape):
            raise ValueError(
                f"{name} has shape {parameter.shape}, but x of shape {x.shape} has "
                f"{math.prod(shape)} features along axes {features}. Pass one value for each."
            )
    if mask is not None:
        mask = _as_mask(mask, x)
    promoted = jnp.result_type(x, *given.values(), float)
    wide = jnp.promote_types(promoted, "float32")
    scale = jnp.ones(shape, wide) if scale is None else scale.reshape(shape).astype(wide)
    bias = jnp.zeros(shape, wide) if bias is None else bias.reshape(shape).astype(wide)
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        x = x.astype(wide)

    y, mean, variance = _normalize(batch, x, scale, bias, epsilon, mask)
    return y.astype(promoted if dtype is None else dtype), mean, variance


def _as_mask(mask: jax.Array, x: jax.Array) -> jax.Array:
    sizes = zip(mask.shape[::-1], x.shape[::-1], strict=False)
    if mask.ndim > x.ndim or any(own not in (1, full) for own, full in sizes):
        raise ValueError(
            f"mask has shape {mask.shape}, but x has shape {x.shape}. "
            "Give it a shape that broadcasts to x's, for example with mask[..., None]."
        )
    return lax.broadcast_to_rank(mask.astype(bool), x.ndim)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _normalize(
    batch: _Batch,
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array,
    epsilon: jax.Array,
    mask: jax.Array | None,
) -> Arrays:
    x = x.astype(scale.dtype)
    mean = batch.mean(x, mask)
    centred = x - prevent_cse(mean, 0)
    variance = batch.mean(_inner(centred, centred), mask)
    inverse = lax.rsqrt(variance + epsilon)
    if batch.shares(scale):
        return (x - mean) * (inverse * scale) + bias, mean, variance
    return (x - mean) * inverse * scale + bias, mean, variance


@_normalize.defjvp
def _normalize_jvp(batch: _Batch, primals: Any, tangents: Any) -> tuple[Arrays, Arrays]:
    """Arranged so that its transpose is a few reductions and one elementwise pass."""
    x, scale, _, epsilon, mask = primals
    y, mean, variance = _normalize(batch, *primals)
    inverse = lax.rsqrt(variance + epsilon)

    def with_one_gain(x: jax.Array, dx: Any, dscale: Any, dbias: Any, depsilon: Any) -> Arrays:
        x, dx, gain = x.astype(mean.dtype), dx.astype(mean.dtype), inverse * scale
        dmean = batch.mean(dx, mask)
        dvariance = 2 * batch.mean(_inner(x - mean, dx), mask)
        dgain = inverse * dscale - gain * (inverse * inverse / 2) * (dvariance + depsilon)
        dy = dx * gain + (x - prevent_cse(mean, 1)) * dgain + (dbias - dmean * gain)
        return dy, dmean, dvariance

    def with_many_gains(x: jax.Array, dx: Any, dscale: Any, dbias: Any, depsilon: Any) -> Arrays:
        x = x.astype(mean.dtype)
        centred = [x - prevent_cse(mean, reader) for reader in (1, 2, 3)]
        scaled = dx.astype(mean.dtype) * prevent_cse(inverse, 1)
        shift = batch.mean(scaled, mask)
        spread = 2 * batch.mean(_inner(centred[0], scaled), mask)
        stretch = inverse * inverse / 2 * (spread + inverse * depsilon)
        dy = scaled * prevent_cse(scale, 0) - shift * prevent_cse(scale, 1)
        dy -= stretch * centred[1] * prevent_cse(scale, 2)
        dy += dscale * prevent_cse(inverse, 2) * centred[2] + dbias
        return dy, shift / inverse, spread / inverse

    linear = remat_jvp(with_one_gain if batch.shares(scale) else with_many_gains)
    return (y, mean, variance), linear(x, *tangents[:4])


def _inner(a: jax.Array, b: jax.Array) -> jax.Array:
    return (a.conj() * b).real

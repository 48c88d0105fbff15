"""Batch and layer normalisation: the same statistics, over different dimensions."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from flax_xla_ops._core import compat
from flax_xla_ops._core.arguments import canonicalize_axes, to_hashable
from flax_xla_ops._core.dtypes import upcast
from flax_xla_ops._core.manual_axes import cast_to_varying, to_axis_tuple
from flax_xla_ops._core.types import PyTree
from flax_xla_ops._lowering.portable.fusion import prevent_cse, remat_jvp
from flax_xla_ops.ops._sums import broadcast_each, sum_each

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
    axis_index_groups: Sequence[Sequence[int]] | None = None,
    dtype: DTypeLike | None = None,
) -> Arrays:
    """Computes ``(x - mean) * rsqrt(variance + epsilon) * scale + bias``.

    It uses the stable two-pass variance, so a large mean loses no precision. Sums are in
    at least float32. The backward pass saves ``x``, in its own dtype, and a few values for
    each feature.

    Args:
        x: An array of any rank.
        scale: ``[features]``, or ``None`` for 1.
        bias: ``[features]``, or ``None`` for 0.
        axis: The feature dimension. Statistics are over every other dimension.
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
    reduction = _Reduction(dims, *to_hashable((axis_name, axis_index_groups)))
    y, mean, variance = _check_and_normalize(
        x, scale, bias, epsilon, mask, reduction, features, dtype
    )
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
    axis_index_groups: Sequence[Sequence[int]] | None = None,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """Normalises ``x`` over ``reduction_axes``, then scales and shifts it.

    Its accuracy and what its backward pass saves are as in ``batch_norm``.

    Args:
        x: An array of any rank.
        scale: One value for each feature, or ``None`` for 1.
        bias: One value for each feature, or ``None`` for 0.
        reduction_axes: The dimensions that the mean and variance are taken over.
        feature_axes: The dimensions that ``scale`` and ``bias`` span.
        epsilon: Keeps constant rows finite.
        mask: Broadcasts to ``x``. Only true positions count in the statistics.
        axis_name: Also take statistics over these ``shard_map`` or ``vmap`` axes.
        axis_index_groups: As in ``lax.psum``.
        dtype: The output's dtype. The default promotes ``x``, ``scale`` and ``bias``.

    Returns:
        An array shaped like ``x``.

    Examples:
        >>> print(ops.layer_norm(jnp.array([9999.0, 10001.0]), epsilon=0.0))
        [-1.  1.]
    """
    dims = canonicalize_axes(x, to_hashable(reduction_axes), "reduction_axes")
    features = canonicalize_axes(x, to_hashable(feature_axes), "feature_axes")
    reduction = _Reduction(dims, *to_hashable((axis_name, axis_index_groups)))
    return _check_and_normalize(x, scale, bias, epsilon, mask, reduction, features, dtype)[0]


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
    """Normalises ``x`` by given statistics, which span its dimensions ``features``."""
    shape = [size if dim in features else 1 for dim, size in enumerate(x.shape)]
    gain = lax.rsqrt(variance + epsilon)
    dtype = dtype or jnp.result_type(x, mean, gain, *(p for p in (scale, bias) if p is not None))
    y = (upcast(x) - mean.reshape(shape)) * (gain if scale is None else gain * scale).reshape(shape)
    return (y if bias is None else y + bias.reshape(shape)).astype(dtype)


@dataclass(frozen=True)
class _Reduction:
    """The dimensions and named axes that statistics are taken over."""

    dims: tuple[int, ...]
    axis_name: Hashable | None
    axis_index_groups: Sequence[Sequence[int]] | None

    def mean(self, x: jax.Array, mask: jax.Array | None) -> jax.Array:
        return self.mean_each([x], mask)[0]

    def mean_each(self, arrays: Sequence[jax.Array], mask: jax.Array | None) -> list[jax.Array]:
        count: ArrayLike = math.prod(arrays[0].shape[dim] for dim in self.dims)
        if mask is not None:
            arrays, count = [jnp.where(mask, x, 0) for x in arrays], self._count(mask, arrays[0])
        count = self._psum(count)
        return [self._psum(total) / count for total in sum_each(arrays, self.dims)]

    def is_constant(self, parameter: jax.Array) -> bool:
        """Returns whether ``parameter`` is constant along the reduced dimensions."""
        return all(parameter.shape[dim] == 1 for dim in self.dims)

    def _count(self, mask: jax.Array, x: jax.Array) -> jax.Array:
        repeats = math.prod(x.shape[dim] for dim in self.dims if mask.shape[dim] == 1)
        return mask.sum(self.dims, "int32", keepdims=True).astype(x.real.dtype) * repeats

    def _psum(self, x: ArrayLike) -> jax.Array:
        if self.axis_name is None:
            return cast(jax.Array, x)
        if isinstance(x, jax.Array):
            x = cast_to_varying(x, to_axis_tuple(self.axis_name))
        return lax.psum(x, self.axis_name, axis_index_groups=self.axis_index_groups)


@partial(jax.jit, static_argnums=(5, 6, 7), inline=compat.INLINE_WHILE_TRACING)
def _check_and_normalize(
    x: jax.Array,
    scale: jax.Array | None,
    bias: jax.Array | None,
    epsilon: jax.Array,
    mask: jax.Array | None,
    reduction: _Reduction,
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
        mask = _parse_mask(mask, x)
    promoted = jnp.result_type(x, *given.values(), float)
    compute_dtype = jnp.promote_types(promoted, "float32")
    scale = (
        jnp.ones(shape, compute_dtype)
        if scale is None
        else scale.reshape(shape).astype(compute_dtype)
    )
    bias = (
        jnp.zeros(shape, compute_dtype)
        if bias is None
        else bias.reshape(shape).astype(compute_dtype)
    )
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        x = x.astype(compute_dtype)

    y, mean, variance = _normalize(reduction, x, scale, bias, epsilon, mask)
    return y.astype(promoted if dtype is None else dtype), mean, variance


def _parse_mask(mask: jax.Array, x: jax.Array) -> jax.Array:
    sizes = zip(mask.shape[::-1], x.shape[::-1], strict=False)
    if mask.ndim > x.ndim or any(size not in (1, full) for size, full in sizes):
        raise ValueError(
            f"mask has shape {mask.shape}, but x has shape {x.shape}. "
            "Give it a shape that broadcasts to x's, for example with mask[..., None]."
        )
    return lax.broadcast_to_rank(mask.astype(bool), x.ndim)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _normalize(
    reduction: _Reduction,
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array,
    epsilon: jax.Array,
    mask: jax.Array | None,
) -> Arrays:
    x = x.astype(scale.dtype)
    mean = reduction.mean(x, mask)
    centred = x - prevent_cse(mean, 0)
    variance = reduction.mean(_multiply_conj(centred, centred), mask)
    inv_std = lax.rsqrt(variance + epsilon)
    if reduction.is_constant(scale):
        return (x - mean) * (inv_std * scale) + bias, mean, variance
    return (x - mean) * inv_std * scale + bias, mean, variance


@_normalize.defjvp
def _normalize_jvp(
    reduction: _Reduction, primals: PyTree, tangents: PyTree
) -> tuple[Arrays, Arrays]:
    """Computes the tangents in a form that transposes to a few reductions and one pass."""
    x, scale, _, epsilon, mask = primals
    y, mean, variance = _normalize(reduction, *primals)
    inv_std = lax.rsqrt(variance + epsilon)

    def jvp_constant_scale(
        x: jax.Array, dx: jax.Array, dscale: jax.Array, dbias: jax.Array, depsilon: jax.Array
    ) -> Arrays:
        dx, gain = dx.astype(mean.dtype), inv_std * scale
        # The sums stay outside the recomputed calls, where they can fuse what makes their terms.
        products = remat_jvp(_correlate_centred)(x, mean, dx)
        dmean, covariance = reduction.mean_each([dx, products], mask)
        dvariance = 2 * covariance
        dgain = inv_std * dscale - gain * (inv_std * inv_std / 2) * (dvariance + depsilon)
        slope, shift = broadcast_each([dgain, dbias - dmean * gain], x, reduction.dims)
        dy = dx * gain + remat_jvp(_scale_centred)(x, prevent_cse(mean, 1), slope) + shift
        return dy, dmean, dvariance

    def jvp_varying_scale(
        x: jax.Array, dx: jax.Array, dscale: jax.Array, dbias: jax.Array, depsilon: jax.Array
    ) -> Arrays:
        x = x.astype(mean.dtype)
        centred = [x - prevent_cse(mean, reader) for reader in (1, 2, 3)]
        scaled = dx.astype(mean.dtype) * prevent_cse(inv_std, 1)
        scaled_dmean = reduction.mean(scaled, mask)
        scaled_dvariance = 2 * reduction.mean(_multiply_conj(centred[0], scaled), mask)
        correction = inv_std * inv_std / 2 * (scaled_dvariance + inv_std * depsilon)
        dy = scaled * prevent_cse(scale, 0) - scaled_dmean * prevent_cse(scale, 1)
        dy -= correction * centred[1] * prevent_cse(scale, 2)
        dy += dscale * prevent_cse(inv_std, 2) * centred[2] + dbias
        return dy, scaled_dmean / inv_std, scaled_dvariance / inv_std

    linear = jvp_constant_scale if reduction.is_constant(scale) else remat_jvp(jvp_varying_scale)
    return (y, mean, variance), linear(x, *tangents[:4])


def _correlate_centred(x: jax.Array, mean: jax.Array, dx: jax.Array) -> jax.Array:
    return _multiply_conj(x.astype(mean.dtype) - mean, dx)


def _scale_centred(x: jax.Array, mean: jax.Array, slope: jax.Array) -> jax.Array:
    return (x.astype(mean.dtype) - mean) * slope


def _multiply_conj(a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns ``a * b``, or for complex numbers their real inner product."""
    return (a.conj() * b).real

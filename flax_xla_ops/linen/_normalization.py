"""Normalisation layers."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from flax.core import meta

from flax_xla_ops._core import compat
from flax_xla_ops._core.arguments import canonicalize_axes
from flax_xla_ops._core.manual_axes import varying_axes
from flax_xla_ops._core.types import Shape
from flax_xla_ops._layers import normalization
from flax_xla_ops.linen._lifting import ShardedParamsMixin, takes_shards


class BatchNorm(ShardedParamsMixin, linen.BatchNorm):
    """Applies batch normalisation, using ``ops.batch_norm``.

    It has the arguments of ``flax.linen.BatchNorm``. In per-shard code, the statistics are those of
    the full batch: each shard is weighted by its number of unmasked positions, and padding is
    left out.

    Attributes:
        axis_name: Further axes to take statistics over. In a bare ``shard_map``, the only ones.
        use_fast_variance: Ignored. The layer always uses the stable two-pass variance.
        force_float32_reductions: Statistics are always computed in at least float32. This only
            chooses whether the running ones are stored in float32 or in ``param_dtype``.

    Examples:
        >>> from flax_xla_ops import linen
        >>> norm = linen.BatchNorm(use_running_average=False)
        >>> y, variables = norm.init_with_output(jax.random.key(0), jnp.array([[9999.0], [10001]]))
        >>> print(y.ravel().round(3))
        [-1.  1.]
    """

    @linen.compact
    @takes_shards
    def __call__(
        self,
        x: jax.Array,
        use_running_average: bool | None = None,
        *,
        mask: jax.Array | None = None,
    ) -> jax.Array:
        """Returns ``x`` normalised, and in training updates the running statistics.

        ``use_running_average`` selects inference. Only positions where ``mask`` is true count
        towards the statistics.
        """
        use_running_average = linen.merge_param(
            "use_running_average", self.use_running_average, use_running_average
        )
        shape = _infer_feature_shape(self, x, canonicalize_axes(x, self.axis))
        stats_dtype = jnp.float32 if self.force_float32_reductions else self.param_dtype
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape, stats_dtype)
        variance = self.variable("batch_stats", "var", jnp.ones, shape, stats_dtype)
        scale, bias = _declare_scale_and_bias(self, shape)
        dtype = compat.infer_linen_dtype(x, scale, bias, dtype=self.dtype)
        arrays = (mean.value, variance.value, scale, bias)
        options: dict[str, Any] = {
            "num_features": math.prod(shape),
            "axis": self.axis,
            "epsilon": self.epsilon,
        }
        if use_running_average:
            return normalization.batch_norm_inference(x, *arrays, **options, dtype=dtype)
        y, *statistics = normalization.batch_norm(
            x,
            *arrays,
            **options,
            mask=mask,
            axis_name=None if self.is_initializing() else self.axis_name,
            axis_index_groups=self.axis_index_groups,
            dtype=dtype,
        )
        if not self.is_initializing():
            for running, value in zip((mean, variance), statistics, strict=True):
                average = normalization.update_running_average(running.value, value, self.momentum)
                if not self.force_float32_reductions:
                    average = average.astype(running.value.dtype)
                running.value = average
        return y


class LayerNorm(ShardedParamsMixin, linen.LayerNorm):
    """Applies layer normalisation, using ``ops.layer_norm``.

    It has the arguments of ``flax.linen.LayerNorm``. In per-shard code, the statistics include the
    features that other devices hold.

    Attributes:
        use_fast_variance: Ignored. The layer always uses the stable two-pass variance.
        force_float32_reductions: Ignored. Statistics are always computed in at least float32.

    Examples:
        >>> from flax_xla_ops import linen
        >>> norm = linen.LayerNorm()
        >>> y, variables = norm.init_with_output(jax.random.key(0), jnp.array([9999.0, 10001.0]))
        >>> print(y.round(3))
        [-1.  1.]
    """

    @linen.compact
    @takes_shards
    def __call__(self, x: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        """Returns ``x`` normalised by the statistics of the positions where ``mask`` is true."""
        shape = _infer_feature_shape(
            self, x, canonicalize_axes(x, self.feature_axes, "feature_axes")
        )
        scale, bias = _declare_scale_and_bias(self, shape)
        dtype = compat.infer_linen_dtype(x, scale, bias, dtype=self.dtype)
        return normalization.layer_norm(
            x,
            scale,
            bias,
            num_features=math.prod(shape),
            reduction_axes=self.reduction_axes,
            feature_axes=self.feature_axes,
            epsilon=self.epsilon,
            mask=mask,
            axis_name=self.axis_name,
            axis_index_groups=self.axis_index_groups,
            dtype=dtype,
        )


def _infer_feature_shape(layer: linen.Module, x: jax.Array, dims: tuple[int, ...]) -> Shape:
    """Returns the full array's sizes along ``dims``, trusting a replicated scale over a guess."""
    local_shape = tuple(x.shape[dim] for dim in dims)
    scale = meta.unbox(layer.get_variable("params", "scale"))
    if scale is not None and not varying_axes(scale) and scale.shape == local_shape:
        return local_shape
    return normalization.infer_full_feature_shape(x, dims)


def _declare_scale_and_bias(
    layer: BatchNorm | LayerNorm, shape: Shape
) -> tuple[jax.Array | None, jax.Array | None]:
    scale = bias = None
    if layer.use_scale:
        scale = layer.param("scale", layer.scale_init, list(shape), layer.param_dtype)
    if layer.use_bias:
        bias = layer.param("bias", layer.bias_init, list(shape), layer.param_dtype)
    return scale, bias

"""``BatchNorm`` and ``LayerNorm``."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from flax.core import meta

from flax_xla_ops._core.arguments import canonicalize_axes
from flax_xla_ops._core.manual_axes import varying_axes
from flax_xla_ops._layers import normalization
from flax_xla_ops.linen._lifting import SplitParameters, takes_shards


class BatchNorm(SplitParameters, linen.BatchNorm):
    """``flax.linen.BatchNorm`` on ``ops.batch_norm``, with the same arguments.

    The statistics are taken in float32 or wider and never cancel, whatever ``use_fast_variance``
    and ``force_float32_reductions`` say. On shards they are the whole batch's, without padding.
    """

    @linen.compact
    @takes_shards
    def __call__(self, x: Any, use_running_average: bool | None = None, *, mask: Any = None) -> Any:
        """Normalises ``x``, and in training updates the running statistics."""
        evaluating = linen.merge_param(
            "use_running_average", self.use_running_average, use_running_average
        )
        shape = _feature_shape(self, x, canonicalize_axes(x, self.axis))
        kept = jnp.float32 if self.force_float32_reductions else self.param_dtype
        running = [
            self.variable("batch_stats", name, fill, shape, kept)
            for name, fill in (("mean", jnp.zeros), ("var", jnp.ones))
        ]
        scale, bias, dtype = _affine(self, x, shape)
        arrays = (running[0].value, running[1].value, scale, bias)
        options: dict[str, Any] = {
            "count": math.prod(shape),
            "axis": self.axis,
            "epsilon": self.epsilon,
        }
        if evaluating:
            return normalization.batch_norm_inference(x, *arrays, **options, dtype=dtype)
        y, *current = normalization.batch_norm(
            x,
            *arrays,
            **options,
            mask=mask,
            axis_name=None if self.is_initializing() else self.axis_name,
            axis_index_groups=self.axis_index_groups,
            dtype=dtype,
        )
        if not self.is_initializing():
            for variable, value in zip(running, current, strict=True):
                old = variable.value
                average = self.momentum * old + (1 - self.momentum) * value.reshape(old.shape)
                variable.value = (
                    average if self.force_float32_reductions else average.astype(old.dtype)
                )
        return y


class LayerNorm(SplitParameters, linen.LayerNorm):
    """``flax.linen.LayerNorm`` on ``ops.layer_norm``, with the same arguments.

    Its statistics are as exact as ``BatchNorm``'s, and on shards include every device's features.
    """

    @linen.compact
    @takes_shards
    def __call__(self, x: Any, *, mask: Any = None) -> Any:
        """Normalises ``x``."""
        shape = _feature_shape(self, x, canonicalize_axes(x, self.feature_axes, "feature_axes"))
        scale, bias, dtype = _affine(self, x, shape)
        return normalization.layer_norm(
            x,
            scale,
            bias,
            count=math.prod(shape),
            reduction_axes=self.reduction_axes,
            feature_axes=self.feature_axes,
            epsilon=self.epsilon,
            mask=mask,
            axis_name=self.axis_name,
            axis_index_groups=self.axis_index_groups,
            dtype=dtype,
        )


def _feature_shape(layer: linen.Module, x: jax.Array, dims: tuple[int, ...]) -> tuple[int, ...]:
    """The whole array's. A parameter that is not split tells it best."""
    guess = normalization.infer_full_feature_shape(x, dims)
    local = tuple(x.shape[dim] for dim in dims)
    stored = meta.unbox(layer.get_variable("params", "scale"))
    return (
        local
        if stored is not None and not varying_axes(stored) and stored.shape == local
        else guess
    )


def _affine(layer: BatchNorm | LayerNorm, x: jax.Array, shape: tuple[int, ...]) -> Any:
    """The scale, the bias and the output's dtype."""
    wanted = (
        ("scale", layer.scale_init, layer.use_scale),
        ("bias", layer.bias_init, layer.use_bias),
    )
    arrays = [
        layer.param(name, fill, list(shape), layer.param_dtype) if used else None
        for name, fill, used in wanted
    ]
    return *arrays, linen.dtypes.canonicalize_dtype(x, *arrays, dtype=layer.dtype)

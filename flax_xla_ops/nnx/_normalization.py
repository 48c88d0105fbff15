"""``BatchNorm`` and ``LayerNorm``."""

import math
from typing import Any

import jax
from flax import nnx

from flax_xla_ops import ops
from flax_xla_ops.ops.normalization import feature_dims


class BatchNorm(nnx.BatchNorm):
    """``flax.nnx.BatchNorm`` on ``ops.batch_norm``, with the same arguments.

    The variance never cancels, whatever ``use_fast_variance`` says. With ``axis_name``
    and a mask, each shard is weighted by how many positions it counts.

    Example:
        >>> norm = nnx.BatchNorm(1, rngs=nnx.Rngs(0))
        >>> print(norm(jnp.array([[9999.0], [10001.0]])).ravel().round(3))
        [-1.  1.]
    """

    def __call__(
        self,
        x: jax.Array,
        use_running_average: bool | None = None,
        *,
        mask: jax.Array | None = None,
    ) -> jax.Array:
        """Normalises ``x``, and in training updates the running statistics."""
        features = math.prod(x.shape[dim] for dim in feature_dims(x, self.axis))
        if features != self.num_features:
            raise ValueError(
                f"x has shape {x.shape}, with {features} features along axis {self.axis}, but "
                f"num_features is {self.num_features}. Change num_features or axis to match."
            )
        if use_running_average is None:
            use_running_average = self.use_running_average
        if use_running_average is None or use_running_average:
            return super().__call__(x, use_running_average, mask=mask)

        variables = (self.mean, self.var, self.scale, self.bias)
        values: list[Any] = [None if v is None else v[...] for v in variables]
        x, _, _, scale, bias = self.promote_dtype((x, *values), dtype=self.dtype)
        y, mean, variance = ops.batch_norm(
            x,
            scale,
            bias,
            axis=self.axis,
            epsilon=self.epsilon,
            mask=mask,
            axis_name=self.axis_name,
            axis_index_groups=self.axis_index_groups,
            dtype=self.dtype,
        )
        for running, current in (self.mean, mean), (self.var, variance):
            average = self.momentum * running[...] + (1 - self.momentum) * current
            running[...] = jax.lax.stop_gradient(average)
        return y


class LayerNorm(nnx.LayerNorm):
    """``flax.nnx.LayerNorm`` on ``ops.layer_norm``, with the same arguments.

    The variance never cancels, whatever ``use_fast_variance`` says.
    """

    def __call__(self, x: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        """Normalises ``x``."""
        values: list[Any] = [None if v is None else v[...] for v in (self.scale, self.bias)]
        x, scale, bias = self.promote_dtype((x, *values), dtype=self.dtype)
        return ops.layer_norm(
            x,
            scale,
            bias,
            reduction_axes=self.reduction_axes,
            feature_axes=self.feature_axes,
            epsilon=self.epsilon,
            mask=mask,
            axis_name=self.axis_name,
            axis_index_groups=self.axis_index_groups,
            dtype=self.dtype,
        )

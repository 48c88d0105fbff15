"""Normalisation layers."""

from typing import Any

import jax
from flax import nnx

from flax_xla_ops._layers import normalization
from flax_xla_ops.spmd._shards.per_shard import takes_shards


class BatchNorm(nnx.BatchNorm):
    """Applies batch normalisation, using ``ops.batch_norm``.

    It has the arguments of ``flax.nnx.BatchNorm``. In per-shard code, the statistics are those of
    the full batch: each shard is weighted by its number of unmasked positions, and padding is
    left out.

    Attributes:
        axis_name: Further axes to take statistics over. In a bare ``shard_map``, the only ones.
        use_fast_variance: Ignored. The layer always uses the stable two-pass variance.

    Examples:
        >>> norm = nnx.BatchNorm(1, rngs=nnx.Rngs(0))
        >>> print(norm(jnp.array([[9999.0], [10001.0]])).ravel().round(3))
        [-1.  1.]
    """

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
        if use_running_average is None:
            use_running_average = self.use_running_average
        if use_running_average is None:
            raise ValueError(
                "use_running_average is None. Pass it to the constructor or the call, or set it "
                "with train() or eval()."
            )
        x, mean, variance, scale, bias = _promote_operands(
            self, x, self.mean, self.var, self.scale, self.bias
        )
        options: dict[str, Any] = {
            "num_features": self.num_features,
            "axis": self.axis,
            "epsilon": self.epsilon,
        }
        if use_running_average:
            return normalization.batch_norm_inference(
                x, mean, variance, scale, bias, **options, dtype=self.dtype
            )
        y, *statistics = normalization.batch_norm(
            x,
            mean,
            variance,
            scale,
            bias,
            **options,
            mask=mask,
            axis_name=self.axis_name,
            axis_index_groups=self.axis_index_groups,
            dtype=self.dtype,
        )
        for running, value in zip((self.mean, self.var), statistics, strict=True):
            average = normalization.update_running_average(running[...], value, self.momentum)
            running[...] = jax.lax.stop_gradient(average)
        return y


class LayerNorm(nnx.LayerNorm):
    """Applies layer normalisation, using ``ops.layer_norm``.

    It has the arguments of ``flax.nnx.LayerNorm``. In per-shard code, the statistics include the
    features that other devices hold.

    Attributes:
        use_fast_variance: Ignored. The layer always uses the stable two-pass variance.

    Examples:
        >>> norm = nnx.LayerNorm(2, rngs=nnx.Rngs(0))
        >>> print(norm(jnp.array([9999.0, 10001.0])).round(3))
        [-1.  1.]
    """

    @takes_shards
    def __call__(self, x: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        """Returns ``x`` normalised by the statistics of the positions where ``mask`` is true."""
        x, scale, bias = _promote_operands(self, x, self.scale, self.bias)
        return normalization.layer_norm(
            x,
            scale,
            bias,
            num_features=self.num_features,
            reduction_axes=self.reduction_axes,
            feature_axes=self.feature_axes,
            epsilon=self.epsilon,
            mask=mask,
            axis_name=self.axis_name,
            axis_index_groups=self.axis_index_groups,
            dtype=self.dtype,
        )


def _promote_operands(
    layer: BatchNorm | LayerNorm, x: jax.Array, *variables: nnx.Variable | None
) -> list[Any]:
    """Returns ``x`` and the variables' values, promoted to the layer's dtype."""
    values = [None if variable is None else variable[...] for variable in variables]
    return list(layer.promote_dtype((x, *values), dtype=layer.dtype))

"""``BatchNorm`` and ``LayerNorm``."""

from typing import Any

import jax
from flax import nnx

from flax_xla_ops._layers import normalization
from flax_xla_ops.spmd._shards.per_shard import takes_shards


class BatchNorm(nnx.BatchNorm):
    """``flax.nnx.BatchNorm`` on ``ops.batch_norm``, with the same arguments.

    The variance never cancels, whatever ``use_fast_variance`` says. On shards, the statistics
    are the whole batch's: each shard is weighted by how many positions it counts, and padding
    counts for nothing. In a bare ``shard_map`` they are over ``axis_name``.

    Examples:
        >>> norm = nnx.BatchNorm(1, rngs=nnx.Rngs(0))
        >>> print(norm(jnp.array([[9999.0], [10001.0]])).ravel().round(3))
        [-1.  1.]
    """

    @takes_shards
    def __call__(self, x: Any, use_running_average: bool | None = None, *, mask: Any = None) -> Any:
        """Normalises ``x``, and in training updates the running statistics."""
        if use_running_average is None:
            use_running_average = self.use_running_average
        if use_running_average is None:
            raise ValueError(
                "use_running_average is None. Pass it to the constructor or the call, or set it "
                "with train() or eval()."
            )
        x, *variables = _promoted(self, x, self.mean, self.var, self.scale, self.bias)
        options: dict[str, Any] = {
            "count": self.num_features,
            "axis": self.axis,
            "epsilon": self.epsilon,
        }
        if use_running_average:
            return normalization.batch_norm_inference(x, *variables, **options, dtype=self.dtype)
        y, *current = normalization.batch_norm(
            x,
            *variables,
            **options,
            mask=mask,
            axis_name=self.axis_name,
            axis_index_groups=self.axis_index_groups,
            dtype=self.dtype,
        )
        for running, value in zip((self.mean, self.var), current, strict=True):
            average = self.momentum * running[...] + (1 - self.momentum) * value
            running[...] = jax.lax.stop_gradient(average)
        return y


class LayerNorm(nnx.LayerNorm):
    """``flax.nnx.LayerNorm`` on ``ops.layer_norm``, with the same arguments.

    The variance never cancels, whatever ``use_fast_variance`` says. On shards that split the
    features, the statistics are over all of them.
    """

    @takes_shards
    def __call__(self, x: Any, *, mask: Any = None) -> Any:
        """Normalises ``x``."""
        return normalization.layer_norm(
            *_promoted(self, x, self.scale, self.bias),
            count=self.num_features,
            reduction_axes=self.reduction_axes,
            feature_axes=self.feature_axes,
            epsilon=self.epsilon,
            mask=mask,
            axis_name=self.axis_name,
            axis_index_groups=self.axis_index_groups,
            dtype=self.dtype,
        )


def _promoted(layer: BatchNorm | LayerNorm, x: jax.Array, *variables: Any) -> list[Any]:
    values = [None if variable is None else variable[...] for variable in variables]
    return list(layer.promote_dtype((x, *values), dtype=layer.dtype))

"""``BatchNormalization`` and ``LayerNormalization``."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import keras

from flax_xla_ops._layers import normalization
from flax_xla_ops.keras._layers.base import array, replaces_stock
from flax_xla_ops.keras._sharding.state import assign


@replaces_stock
class BatchNormalization(keras.layers.BatchNormalization):
    """``keras.layers.BatchNormalization`` on ``ops.batch_norm``.

    In ``PerShard``, the statistics are the whole batch's: each shard is weighted by how many
    positions it counts, and padding counts for nothing.

    Examples:
        >>> from flax_xla_ops.keras import layers
        >>> norm = layers.BatchNormalization(epsilon=0.0)
        >>> print(norm(jnp.array([[9999.0], [10001.0]]), training=True).ravel())
        [-1.  1.]
    """

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> jax.Array:
        if mask is not None and mask.ndim != inputs.ndim - 1:
            raise ValueError(
                f"mask has shape {mask.shape}, but inputs has shape {inputs.shape}. "
                "Pass a mask without the last dimension."
            )
        learning = training and self.trainable
        if learning and self.renorm:
            return super().call(inputs, training, mask)
        weights = (self.moving_mean, self.moving_variance, self.gamma, self.beta)
        wide = keras.backend.result_type(inputs.dtype, "float32")
        mean, variance, *affine = (None if w is None else array(w).astype(wide) for w in weights)
        options = self._options() | {"dtype": self.compute_dtype}
        if not learning:
            return normalization.batch_norm_inference(inputs, mean, variance, *affine, **options)

        running = mean, variance
        if mask is None:
            arrays: Any = (*running, *affine)
            y, *current = normalization.batch_norm(
                inputs, *arrays, mask=None, axis_name=None, **options
            )
        else:
            current = self._moments(inputs, mask)
            y = normalization.batch_norm_inference(inputs, *current, *affine, **options)
        for variable, old, new in zip(weights[:2], running, current, strict=True):
            assign(variable, old * self.momentum + new * (1.0 - self.momentum))
        return y

    def _moments(self, inputs: jax.Array, mask: Any) -> list[jax.Array]:
        """The batch's mean and variance. Stock's renormalisation takes them from here too."""
        running = array(self.moving_mean), array(self.moving_variance)

        def moments(x: jax.Array, like: Any, mask: Any = None) -> list[jax.Array]:
            options: Any = self._options() | {"mask": mask, "axis_name": None}
            return list(normalization.batch_norm(x, like[0], like[1], None, None, **options)[1:])

        if mask is not None:
            # As in stock, a feature with no position to count has a mean and variance of 0.
            mask = mask[..., None].astype(bool)
            local = jnp.zeros(inputs.shape[self.axis])
            share, _ = moments(jnp.where(mask, jnp.ones_like(inputs), 0), (local, local))
            others = [dim for dim in range(inputs.ndim) if dim != self.axis % inputs.ndim]
            empty = jnp.expand_dims(share == 0, others)
            inputs, mask = jnp.where(empty, 0, inputs), mask | empty
        return moments(inputs, running, mask)

    def _options(self) -> dict[str, Any]:
        return {"count": self.moving_mean.shape[0], "axis": self.axis, "epsilon": self.epsilon}


@replaces_stock
class LayerNormalization(keras.layers.LayerNormalization):
    """``keras.layers.LayerNormalization`` on ``ops.layer_norm``.

    On shards that split the features, the statistics are over all of them.
    """

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        self._whole_sizes = tuple(input_shape[dim] for dim in self.axis)

    def call(self, inputs: Any) -> jax.Array:
        if self.rms_scaling:
            return super().call(inputs)
        axes = tuple(self.axis)
        sizes = (n or inputs.shape[dim] for n, dim in zip(self._whole_sizes, axes, strict=True))
        y = normalization.layer_norm(
            inputs,
            array(self.gamma),
            array(self.beta),
            count=math.prod(sizes),
            reduction_axes=axes,
            feature_axes=axes,
            epsilon=keras.config.epsilon() if self.epsilon is None else self.epsilon,
            mask=None,
            axis_name=None,
            dtype=inputs.dtype,
        )
        return y.astype(self.compute_dtype)

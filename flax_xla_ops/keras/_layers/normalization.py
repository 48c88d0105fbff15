"""``BatchNormalization`` and ``LayerNormalization``."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras

from flax_xla_ops._layers import normalization
from flax_xla_ops.keras._registry import register_replacement
from flax_xla_ops.keras._variables import assign_variable, read_variable


@register_replacement
class BatchNormalization(keras.layers.BatchNormalization):
    """Normalises over the batch, with ``ops.batch_norm``.

    In ``PerShard``, the statistics are those of the full batch: each shard is weighted by its
    number of unmasked positions, and padding is left out.

    Args:
        *args: As in ``keras.layers.BatchNormalization``.
        **kwargs: As in ``keras.layers.BatchNormalization``.

    Examples:
        >>> from flax_xla_ops.keras import layers
        >>> norm = layers.BatchNormalization(epsilon=0.0)
        >>> print(norm(jnp.array([[9999.0], [10001.0]]), training=True).ravel())
        [-1.  1.]
    """

    def call(
        self, inputs: jax.Array, training: bool | None = None, mask: jax.Array | None = None
    ) -> jax.Array:
        """Normalises ``inputs``.

        Args:
            inputs: The batch.
            training: Whether to use the batch's statistics and update the moving ones. A layer that
                is not trainable always uses the moving ones.
            mask: Which positions count towards the statistics. It lacks the last dimension.

        Returns:
            An array shaped like ``inputs``, in the compute dtype.
        """
        if mask is not None and mask.ndim != inputs.ndim - 1:
            raise ValueError(
                f"mask has shape {mask.shape}, but inputs has shape {inputs.shape}. "
                "Pass a mask without the last dimension."
            )
        use_batch_stats = training and self.trainable
        if use_batch_stats and self.renorm:
            return super().call(inputs, training, mask)

        stats_dtype = keras.backend.result_type(inputs.dtype, "float32")
        moving_variables = self.moving_mean, self.moving_variance
        mean, variance = (read_variable(v).astype(stats_dtype) for v in moving_variables)
        scale, bias = (
            None if v is None else read_variable(v).astype(stats_dtype)
            for v in (self.gamma, self.beta)
        )
        options = self._get_norm_options() | {"dtype": self.compute_dtype}
        if not use_batch_stats:
            return normalization.batch_norm_inference(
                inputs, mean, variance, scale, bias, **options
            )

        if mask is None:
            y, batch_mean, batch_variance = normalization.batch_norm(
                inputs, mean, variance, scale, bias, mask=None, axis_name=None, **options
            )
        else:
            batch_mean, batch_variance = self._moments(inputs, mask)
            y = normalization.batch_norm_inference(
                inputs, batch_mean, batch_variance, scale, bias, **options
            )
        self._update_moving_average(self.moving_mean, mean, batch_mean)
        self._update_moving_average(self.moving_variance, variance, batch_variance)
        return y

    def _moments(self, inputs: jax.Array, mask: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        """Returns the batch's mean and variance.

        Stock calls this too: see ``test_keras_renormalisation_calls_moments``.
        """
        moving_stats = read_variable(self.moving_mean), read_variable(self.moving_variance)

        def compute_moments(
            x: jax.Array, like: tuple[jax.Array, jax.Array], mask: jax.Array | None = None
        ) -> tuple[jax.Array, jax.Array]:
            """Returns statistics that are full or local, as those in ``like`` are."""
            return normalization.batch_norm(
                x, *like, None, None, mask=mask, axis_name=None, **self._get_norm_options()
            )[1:]

        if mask is not None:
            # As in stock, a feature whose positions are all masked has a mean and variance of 0.
            mask = mask[..., None].astype(bool)
            local_zeros = jnp.zeros(inputs.shape[self.axis])
            indicator = jnp.where(mask, jnp.ones_like(inputs), 0)
            unmasked_fraction, _ = compute_moments(indicator, (local_zeros, local_zeros))
            reduced_dims = [dim for dim in range(inputs.ndim) if dim != self.axis % inputs.ndim]
            all_masked = jnp.expand_dims(unmasked_fraction == 0, reduced_dims)
            inputs, mask = jnp.where(all_masked, 0, inputs), mask | all_masked
        return compute_moments(inputs, moving_stats, mask)

    def _update_moving_average(
        self, variable: keras.Variable, old: jax.Array, new: jax.Array
    ) -> None:
        assign_variable(variable, old * self.momentum + new * (1.0 - self.momentum))

    def _get_norm_options(self) -> dict[str, Any]:
        return {
            "num_features": self.moving_mean.shape[0],
            "axis": self.axis,
            "epsilon": self.epsilon,
        }


@register_replacement
class LayerNormalization(keras.layers.LayerNormalization):
    """Normalises each example over its features, with ``ops.layer_norm``.

    In per-shard code that splits the features, the statistics still cover all of them.
    ``rms_scaling=True`` runs Keras's own code.

    Args:
        *args: As in ``keras.layers.LayerNormalization``.
        **kwargs: As in ``keras.layers.LayerNormalization``.

    Examples:
        >>> from flax_xla_ops.keras import layers
        >>> print(layers.LayerNormalization(epsilon=0.0)(jnp.array([[9999.0, 10001.0]])))
        [[-1.  1.]]
    """

    def build(self, input_shape: Sequence[int | None]) -> None:
        """Creates the weights for the full, unsharded ``input_shape``."""
        super().build(input_shape)
        self._full_sizes = tuple(input_shape[dim] for dim in self.axis)

    def call(self, inputs: jax.Array) -> jax.Array:
        """Returns the normalised ``inputs``, in the compute dtype."""
        if self.rms_scaling:
            return super().call(inputs)
        axes = tuple(self.axis)
        sizes = (n or inputs.shape[dim] for n, dim in zip(self._full_sizes, axes, strict=True))
        scale, bias = (None if v is None else read_variable(v) for v in (self.gamma, self.beta))
        y = normalization.layer_norm(
            inputs,
            scale,
            bias,
            num_features=math.prod(sizes),
            reduction_axes=axes,
            feature_axes=axes,
            epsilon=keras.config.epsilon() if self.epsilon is None else self.epsilon,
            mask=None,
            axis_name=None,
            dtype=inputs.dtype,
        )
        return y.astype(self.compute_dtype)

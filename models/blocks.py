"""Blocks that the sample models share."""

from types import ModuleType

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from flax_xla_ops import nnx


class ConvNormRelu(nnx.Module):
    """A square convolution, batch normalisation and ReLU."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int,
        *,
        stride: int = 1,
        groups: int = 1,
        layers: ModuleType = nnx,
        rngs: nnx.Rngs,
    ) -> None:
        self.conv = layers.Conv(
            inputs,
            outputs,
            (size, size),
            stride,
            feature_group_count=groups,
            use_bias=False,
            rngs=rngs,
        )
        # Flax's default of 0.99 would leave the statistics of a short run stale.
        self.norm = layers.BatchNorm(outputs, momentum=0.9, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return nnx.relu(self.norm(self.conv(x)))


class ExampleDropout(nnx.Module):
    """Dropout that keys each example's mask by its place in the whole batch.

    So a run is the same on every mesh, which with ``nnx.Dropout`` it is not.
    """

    def __init__(self, rate: float, *, rngs: nnx.Rngs) -> None:
        if not 0 <= rate < 1:
            raise ValueError(f"The dropout rate is {rate}. Pass at least 0, and less than 1.")
        self.rate, self.deterministic = rate, False
        self.rngs = rngs.dropout.fork()

    def __call__(self, x: jax.Array, replica: ArrayLike = 0) -> jax.Array:
        """``replica`` tells which shard of the batch ``x`` is."""
        if self.deterministic or not self.rate:
            return x
        key = self.rngs()

        def kept(example: jax.Array) -> jax.Array:
            own = jax.random.fold_in(key, example)
            return jax.random.bernoulli(own, 1 - self.rate, x.shape[1:])

        examples = replica * len(x) + jnp.arange(len(x))
        return jnp.where(jax.vmap(kept)(examples), x / (1 - self.rate), 0)

    def set_view(self, deterministic: bool | None = None) -> None:
        """For ``nnx.view``."""
        if deterministic is not None:
            self.deterministic = deterministic

"""Blocks that the sample models share."""

from types import ModuleType

import jax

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

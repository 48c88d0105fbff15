"""MobileNet: a stack of depthwise separable convolutions."""

from collections.abc import Sequence
from functools import partial
from types import ModuleType

import jax

from flax_xla_ops import nnx, spmd
from flax_xla_ops.models.blocks import ConvNormRelu, ExampleDropout


class MobileNet(nnx.Module):
    """Classifies ``[batch, height, width, channels]``. The defaults suit 28 to 32 pixels.

    Under a mesh, each device runs the blocks on its own examples.

    Args:
        channels: The images' channels.
        classes: How many logits to return.
        stem: The first convolution's features.
        blocks: ``(features, stride)`` of each depthwise separable block.
        dropout: The share of the pooled features that training drops.
        batch_axis: The mesh axis that splits the batch. XLA partitions over any others.
        layers: Where layers come from. ``flax.nnx`` gives the same model on stock ones, all of
            which XLA partitions.
        rngs: Draws the initial parameters and the dropout masks.

    Example:
        >>> from flax_xla_ops.models import MobileNet
        >>> MobileNet(1, 10, blocks=[(8, 2)], rngs=nnx.Rngs(0))(jnp.ones((2, 28, 28, 1))).shape
        (2, 10)
    """

    def __init__(
        self,
        channels: int,
        classes: int,
        *,
        stem: int = 16,
        blocks: Sequence[tuple[int, int]] = ((32, 2), (64, 1), (128, 2), (128, 1)),
        dropout: float = 0.05,
        batch_axis: str = "data",
        layers: ModuleType = nnx,
        rngs: nnx.Rngs,
    ) -> None:
        unit = partial(ConvNormRelu, layers=layers, rngs=rngs)
        units, width = [unit(channels, stem, 3)], stem
        for features, stride in blocks:
            units += [unit(width, width, 3, stride=stride, groups=width), unit(width, features, 1)]
            width = features
        self.body = nnx.Sequential(*units)
        self.head = layers.Linear(width, classes, rngs=rngs)
        self.dropout = ExampleDropout(dropout, rngs=rngs)
        self.by_hand = layers is nnx  # stock BatchNorm would be wrong on shards
        self.to_shards = nnx.FullToShard(jax.P(batch_axis), pad="edge", axis_names=[batch_axis])
        self.to_full = nnx.ShardToFull(jax.P(batch_axis))
        self.replica = nnx.ReplicaId(batch_axis)

    def __call__(self, images: jax.Array) -> jax.Array:
        if not self.by_hand:
            return self.head(self.dropout(self._pooled(images)))
        features = spmd.per_shard(MobileNet._on_shard)(self, self.to_shards(images))
        return self.head(self.to_full(features))

    def _on_shard(self, images: jax.Array) -> jax.Array:
        return self.dropout(self._pooled(images), self.replica())

    def _pooled(self, images: jax.Array) -> jax.Array:
        return self.body(images).mean(axis=(1, 2))

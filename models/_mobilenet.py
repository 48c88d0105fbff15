"""MobileNet, made data-parallel with ``FullToShard`` and ``ShardToFull``."""

from collections.abc import Sequence
from functools import partial
from types import ModuleType

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from flax_xla_ops import nnx, spmd
from flax_xla_ops._core.arguments import parse_int
from flax_xla_ops.models._blocks import ConvNormRelu, ExampleDropout, global_average_pool
from flax_xla_ops.models._partitioning import (
    DATA,
    FSDP,
    MODEL,
    batch_axes,
    get_mesh_for,
    shard_batch,
)


class MobileNet(nnx.Module):
    """Classifies images with a MobileNet. The defaults suit 28 to 32 pixels.

    Under a mesh, each device runs the blocks on its own examples.

    Args:
        channels: The number of channels in the images.
        classes: The number of logits for each image.
        stem: The number of features that the first convolution outputs.
        blocks: The ``(features, stride)`` of each depthwise separable block.
        dropout: The fraction of the pooled features that training drops.
        dtype: The dtype that the blocks compute in. Parameters and logits are float32.
        layers: The module that supplies the layers. ``flax.nnx`` gives the same model on stock
            layers, which XLA partitions by itself.
        rngs: Draws the initial parameters and the dropout masks.

    Examples:
        >>> from flax_xla_ops.models import MobileNet
        >>> model = nnx.eval_shape(lambda: MobileNet(1, 10, rngs=nnx.Rngs(0)))
        >>> nnx.eval_shape(MobileNet.__call__, model, jnp.ones((2, 28, 28, 1))).shape
        (2, 10)
    """

    mesh_axes: tuple[str, ...] = (DATA, FSDP, MODEL)

    def __init__(
        self,
        channels: int,
        classes: int,
        *,
        stem: int = 16,
        blocks: Sequence[Sequence[int]] = ((32, 2), (64, 1), (128, 2), (128, 1)),
        dropout: float = 0.05,
        dtype: DTypeLike | None = None,
        layers: ModuleType = nnx,
        rngs: nnx.Rngs,
    ) -> None:
        parse_int("stem", stem)
        if any(len(block) != 2 or min(block) < 1 for block in blocks):
            raise ValueError(f"blocks is {blocks}. Pass pairs of positive features and strides.")
        conv = partial(ConvNormRelu, dtype=dtype, layers=layers, rngs=rngs)
        body, width = [conv(channels, stem, 3)], stem
        for features, stride in blocks:
            body += [conv(width, width, 3, stride=stride, groups=width), conv(width, features, 1)]
            width = features
        self.body = nnx.Sequential(*body, global_average_pool)
        self.head = layers.Linear(width, classes, rngs=rngs)
        self.dropout = ExampleDropout(dropout, rngs=rngs)
        self.uses_shards = layers is nnx  # stock BatchNorm would be wrong on shards

    def __call__(self, images: jax.Array) -> jax.Array:
        """Maps ``[batch, height, width, channels]`` to float32 logits, ``[batch, classes]``."""
        axes = batch_axes(get_mesh_for(self))
        if not (self.uses_shards and axes):
            return self.head(self.dropout(self.body(shard_batch(images))))
        # Only the batch's axes become manual, so XLA can still split the features.
        shards = nnx.FullToShard(jax.P(axes), pad="edge", axis_names=axes)(images)
        features = spmd.per_shard(self._extract_local_features)(shards, nnx.ReplicaId(axes))
        return self.head(nnx.ShardToFull(jax.P(axes))(features))

    def _extract_local_features(self, images: jax.Array, replica_id: nnx.ReplicaId) -> jax.Array:
        indices = replica_id() * len(images) + jnp.arange(len(images))
        return self.dropout(self.body(images), indices)

"""MobileNet: a stack of depthwise separable convolutions."""

from collections.abc import Sequence
from functools import partial
from types import ModuleType

import jax

from flax_xla_ops import nnx
from flax_xla_ops.models.blocks import ConvNormRelu


class MobileNet(nnx.Module):
    """Classifies ``[batch, height, width, channels]``. The defaults suit 28 to 32 pixels.

    Args:
        channels: The images' channels.
        classes: How many logits to return.
        stem: The first convolution's features.
        blocks: ``(features, stride)`` of each depthwise separable block.
        layers: Where layers come from. ``flax.nnx`` gives the same model on stock ones.
        rngs: Draws the initial parameters.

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

    def __call__(self, images: jax.Array) -> jax.Array:
        return self.head(self.body(images).mean(axis=(1, 2)))

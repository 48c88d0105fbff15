"""ResNet and ResNeXt, data parallel through ``PerShard``."""

from collections.abc import Sequence
from functools import partial
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from flax_xla_ops import nnx
from flax_xla_ops._core.arguments import parse_int
from flax_xla_ops.models._blocks import (
    ConvNorm,
    ConvNormRelu,
    ExampleDropout,
    average_pixels,
    check_stages,
)
from flax_xla_ops.models._partitioning import (
    DATA,
    FSDP,
    MODEL,
    batch_axes,
    select_mesh,
    shard_batch,
)


class ImageNetStem(ConvNormRelu):
    """A 7x7 convolution and a max pool, each of which halves the image."""

    def __init__(self, inputs: int, outputs: int, *, layers: ModuleType, **shared: Any) -> None:
        super().__init__(inputs, outputs, 7, stride=2, padding=3, layers=layers, **shared)
        self.max_pool = layers.max_pool

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.max_pool(super().__call__(x), (3, 3), (2, 2), ((1, 1), (1, 1)))


class ResidualBlock(nnx.Module):
    """Two 3x3 convolutions or, given a ``bottleneck`` width, one between two 1x1."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        bottleneck: int | None,
        stride: int,
        groups: int,
        **shared: Any,
    ) -> None:
        # "SAME" would pad unevenly at stride 2, and so not fit weights from PyTorch.
        if bottleneck is None:
            self.branch = nnx.Sequential(
                ConvNormRelu(inputs, outputs, 3, stride=stride, padding=1, **shared),
                ConvNorm(outputs, outputs, 3, **shared),
            )
        else:
            self.branch = nnx.Sequential(
                ConvNormRelu(inputs, bottleneck, 1, **shared),
                ConvNormRelu(
                    bottleneck, bottleneck, 3, stride=stride, groups=groups, padding=1, **shared
                ),
                ConvNorm(bottleneck, outputs, 1, **shared),
            )
        reshapes = stride > 1 or inputs != outputs
        self.shortcut = ConvNorm(inputs, outputs, 1, stride=stride, **shared) if reshapes else None

    def __call__(self, x: jax.Array) -> jax.Array:
        return nnx.relu(self.branch(x) + (x if self.shortcut is None else self.shortcut(x)))


class ResNet(nnx.Module):
    """Classifies ``[batch, height, width, channels]``. The defaults suit 28 to 32 pixels.

    Args:
        channels: The images' channels.
        classes: How many logits to return.
        stem: The first convolution's features.
        widths: Each stage's features. Every stage but the first halves the image.
        depths: Each stage's number of blocks.
        bottlenecks: Each stage's inner features, for bottleneck blocks in place of basic ones.
        groups: Of each bottleneck's 3x3 convolution. More than one makes a ResNeXt.
        imagenet_stem: Start with a 7x7 convolution and a pool, which quarter a large image.
        mean: Subtracted from each channel of the images, on their scale of -1 to 1.
        std: What each channel is then divided by.
        dropout: The share of the pooled features that training drops.
        dtype: What the blocks compute in. Parameters and logits are float32.
        layers: Where layers come from: our ``nnx``, or ``flax.nnx``.
        rngs: Draws the initial parameters and the dropout masks.
    """

    mesh_axes: tuple[str, ...] = (DATA, FSDP, MODEL)

    def __init__(
        self,
        channels: int,
        classes: int,
        *,
        stem: int = 16,
        widths: Sequence[int] = (16, 32, 64),
        depths: Sequence[int] = (1, 1, 1),
        bottlenecks: Sequence[int] | None = None,
        groups: int = 1,
        imagenet_stem: bool = False,
        mean: Sequence[float] = (0.0,),
        std: Sequence[float] = (1.0,),
        dropout: float = 0.0,
        dtype: DTypeLike | None = None,
        layers: ModuleType = nnx,
        rngs: nnx.Rngs,
    ) -> None:
        parse_int("stem", stem)
        parse_int("groups", groups)
        check_stages(widths=widths, depths=depths)
        if bottlenecks is not None:
            check_stages(widths=widths, bottlenecks=bottlenecks)
        elif groups != 1:
            raise ValueError(f"groups is {groups}, but basic blocks have none. Pass bottlenecks.")
        shared: dict[str, Any] = {"dtype": dtype, "layers": layers, "rngs": rngs}

        start = ImageNetStem if imagenet_stem else partial(ConvNormRelu, size=3)
        steps: list[Any] = [start(channels, stem, **shared)]
        inputs = stem
        for stage, (width, depth) in enumerate(zip(widths, depths, strict=True)):
            inner = None if bottlenecks is None else bottlenecks[stage]
            block: Any = partial(ResidualBlock, bottleneck=inner, groups=groups, **shared)
            first = block(inputs, width, stride=2 if stage else 1)
            rest = [block(width, width, stride=1) for _ in range(depth - 1)]
            steps.append(nnx.Sequential(first, *rest))
            inputs = width

        self.mean, self.std = tuple(mean), tuple(std)
        self.body = nnx.Sequential(*steps, average_pixels)
        self.head = layers.Linear(inputs, classes, rngs=rngs)
        self.dropout = ExampleDropout(dropout, rngs=rngs)
        self.by_hand = layers is nnx  # stock BatchNorm would be wrong on shards

    def __call__(self, images: jax.Array) -> jax.Array:
        axes = batch_axes(select_mesh(self))
        x = (images - jnp.array(self.mean)) / jnp.array(self.std)
        if self.by_hand and axes:
            x = nnx.PerShard(self.body, jax.P(axes), jax.P(axes), axis_names=axes)(x)
        else:
            x = self.body(shard_batch(x))
        return self.head(self.dropout(x))

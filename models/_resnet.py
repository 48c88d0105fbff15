"""ResNet and ResNeXt, made data-parallel with ``PerShard``."""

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
    check_stages,
    global_average_pool,
)
from flax_xla_ops.models._partitioning import (
    DATA,
    FSDP,
    MODEL,
    batch_axes,
    get_mesh_for,
    shard_batch,
)


class ImageNetStem(ConvNormRelu):
    """Applies a 7x7 convolution and a max pool, each of which halves the image."""

    def __init__(
        self, in_features: int, out_features: int, *, layers: ModuleType, **options: Any
    ) -> None:
        super().__init__(
            in_features, out_features, 7, stride=2, padding=3, layers=layers, **options
        )
        self.max_pool = layers.max_pool

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.max_pool(super().__call__(x), (3, 3), (2, 2), ((1, 1), (1, 1)))


class ResidualBlock(nnx.Module):
    """Adds a branch of two 3x3 convolutions or, given a ``bottleneck`` width, 1x1, 3x3 and 1x1."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bottleneck: int | None,
        stride: int,
        groups: int,
        **options: Any,
    ) -> None:
        # "SAME" would pad unevenly at stride 2, and so not fit weights from PyTorch.
        if bottleneck is None:
            self.branch = nnx.Sequential(
                ConvNormRelu(in_features, out_features, 3, stride=stride, padding=1, **options),
                ConvNorm(out_features, out_features, 3, **options),
            )
        else:
            self.branch = nnx.Sequential(
                ConvNormRelu(in_features, bottleneck, 1, **options),
                ConvNormRelu(
                    bottleneck, bottleneck, 3, stride=stride, groups=groups, padding=1, **options
                ),
                ConvNorm(bottleneck, out_features, 1, **options),
            )
        changes_shape = stride > 1 or in_features != out_features
        self.shortcut = (
            ConvNorm(in_features, out_features, 1, stride=stride, **options)
            if changes_shape
            else None
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        return nnx.relu(self.branch(x) + (x if self.shortcut is None else self.shortcut(x)))


class ResNet(nnx.Module):
    """Classifies images with a ResNet or ResNeXt. The defaults suit 28 to 32 pixels.

    Args:
        channels: The number of channels in the images.
        classes: The number of logits for each image.
        stem: The number of features that the first convolution outputs.
        widths: The number of features in each stage. Every stage but the first halves the image.
        depths: The number of blocks in each stage.
        bottlenecks: The inner width of each stage's bottleneck blocks. None gives basic blocks.
        groups: The number of groups in a bottleneck's 3x3 convolution. Several make a ResNeXt.
        imagenet_stem: Whether to start with a 7x7 convolution and a pool, each of stride 2.
        mean: The mean to subtract from each channel of the images, on their scale of -1 to 1.
        std: The standard deviation that each channel is then divided by.
        dropout: The fraction of the pooled features that training drops.
        dtype: The dtype that the blocks compute in. Parameters and logits are float32.
        layers: The module that supplies the layers: our ``nnx``, or ``flax.nnx``.
        rngs: Draws the initial parameters and the dropout masks.

    Examples:
        >>> from flax_xla_ops.models import ResNet
        >>> model = nnx.eval_shape(lambda: ResNet(1, 10, rngs=nnx.Rngs(0)))
        >>> nnx.eval_shape(ResNet.__call__, model, jnp.ones((2, 28, 28, 1))).shape
        (2, 10)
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
        options: dict[str, Any] = {"dtype": dtype, "layers": layers, "rngs": rngs}

        make_stem = ImageNetStem if imagenet_stem else partial(ConvNormRelu, kernel_size=3)
        body: list[nnx.Module] = [make_stem(channels, stem, **options)]
        in_features = stem
        for stage, (width, depth) in enumerate(zip(widths, depths, strict=True)):
            bottleneck = None if bottlenecks is None else bottlenecks[stage]
            blocks = []
            for index in range(depth):
                stride = 2 if stage > 0 and index == 0 else 1
                blocks.append(
                    ResidualBlock(in_features, width, bottleneck, stride, groups, **options)
                )
                in_features = width
            body.append(nnx.Sequential(*blocks))

        self.mean, self.std = tuple(mean), tuple(std)
        self.body = nnx.Sequential(*body, global_average_pool)
        self.head = layers.Linear(in_features, classes, rngs=rngs)
        self.dropout = ExampleDropout(dropout, rngs=rngs)
        self.uses_shards = layers is nnx  # stock BatchNorm would be wrong on shards

    def __call__(self, images: jax.Array) -> jax.Array:
        """Maps ``[batch, height, width, channels]`` to float32 logits, ``[batch, classes]``."""
        axes = batch_axes(get_mesh_for(self))
        x = (images - jnp.array(self.mean)) / jnp.array(self.std)
        if self.uses_shards and axes:
            x = nnx.PerShard(self.body, jax.P(axes), jax.P(axes), axis_names=axes)(x)
        else:
            x = self.body(shard_batch(x))
        return self.head(self.dropout(x))

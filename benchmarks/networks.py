"""Families of network, with sizes drawn from a seed and layers from Flax, ours or PyTorch.

Peer processes import this too, so it must not import JAX.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

Layer = Callable[[Any], Any]
CLASSES = 10
_IMAGENET_CLASSES = 1000


@dataclass
class Builder:
    """Makes layers from one library. ``width`` is the first stage's feature count."""

    nn: Any
    width: int
    depth: int
    shared: dict[str, Any]
    """What every layer with parameters is given."""

    def residual(self, body: list[Layer], shortcut: list[Layer]) -> Layer:
        branches = self.nn.Sequential(*body), self.nn.Sequential(*shortcut) if shortcut else None
        return self.nn.Residual(*branches)

    def conv(self, inputs: int, outputs: int, size: int, stride: int = 1, **options: Any) -> Layer:
        return self.nn.Conv(inputs, outputs, (size, size), stride, **self.shared, **options)

    def conv_norm(
        self, inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1
    ) -> list[Layer]:
        conv = self.conv(inputs, outputs, size, stride, feature_group_count=groups, use_bias=False)
        return [conv, self.nn.BatchNorm(outputs, **self.shared)]

    def head(self, features: int, classes: int = CLASSES) -> list[Layer]:
        return [self.nn.average_pixels, self.nn.Linear(features, classes, **self.shared)]

    def stages(self, count: int) -> list[tuple[int, int, int]]:
        """``(inputs, outputs, stride)`` of each block. A stage halves the image."""
        blocks = [(self.width, self.width, 1)] * self.depth
        for stage in range(1, count):
            width = self.width << stage
            blocks += [(width // 2, width, 2), *[(width, width, 1)] * (self.depth - 1)]
        return blocks


def inverted_residual(
    b: Builder, inputs: int, outputs: int, stride: int, expansion: int
) -> list[Layer]:
    wide = expansion * inputs
    body = [*b.conv_norm(inputs, wide, 1), b.nn.relu6] if expansion > 1 else []
    body += [*b.conv_norm(wide, wide, 3, stride, wide), b.nn.relu6, *b.conv_norm(wide, outputs, 1)]
    return [b.residual(body, [])] if stride == 1 and inputs == outputs else body


def mobilenet(b: Builder) -> list[Layer]:
    layers = [*b.conv_norm(3, b.width, 3, 2), b.nn.relu6]
    for inputs, outputs, stride in b.stages(4):
        layers += inverted_residual(b, inputs, outputs, stride, 4)
    return layers + b.head(outputs)


def mobilenet_v2(b: Builder) -> list[Layer]:
    layers, inputs = [*b.conv_norm(3, 32, 3, 2), b.nn.relu6], 32
    for expansion, outputs, blocks, stride in [
        (1, 16, 1, 1),
        (6, 24, 2, 2),
        (6, 32, 3, 2),
        (6, 64, 4, 2),
        (6, 96, 3, 1),
        (6, 160, 3, 2),
        (6, 320, 1, 1),
    ]:
        for block in range(blocks):
            layers += inverted_residual(b, inputs, outputs, 1 if block else stride, expansion)
            inputs = outputs
    return [*layers, *b.conv_norm(inputs, 1280, 1), b.nn.relu6, *b.head(1280, _IMAGENET_CLASSES)]


def convnext(b: Builder, window: int = 7) -> list[Layer]:
    layers = [b.conv(3, b.width, 4, 4)]
    for inputs, outputs, stride in b.stages(3):
        if stride > 1:
            layers += [b.nn.LayerNorm(inputs, **b.shared), b.conv(inputs, outputs, 2, 2)]
        body = [b.conv(outputs, outputs, window, feature_group_count=outputs)]
        body += [b.nn.LayerNorm(outputs, **b.shared), b.conv(outputs, 4 * outputs, 1), b.nn.gelu]
        layers.append(b.residual([*body, b.conv(4 * outputs, outputs, 1)], []))
    return layers + b.head(outputs)


def resnet_stem(b: Builder, width: int) -> list[Layer]:
    pool = partial(b.nn.max_pool, window_shape=(3, 3), strides=(2, 2), padding="SAME")
    return [*b.conv_norm(3, width, 7, 2), b.nn.relu, pool]


def resnet_block(
    b: Builder, inputs: int, outputs: int, stride: int, bottleneck: int | None, groups: int = 1
) -> list[Layer]:
    """Two 3x3 convolutions, or one of ``bottleneck`` features between two pointwise ones."""
    if bottleneck is None:
        body = [*b.conv_norm(inputs, outputs, 3, stride), b.nn.relu]
        body += b.conv_norm(outputs, outputs, 3)
    else:
        body = [*b.conv_norm(inputs, bottleneck, 1), b.nn.relu]
        body += [*b.conv_norm(bottleneck, bottleneck, 3, stride, groups), b.nn.relu]
        body += b.conv_norm(bottleneck, outputs, 1)
    shortcut = b.conv_norm(inputs, outputs, 1, stride) if stride > 1 or inputs != outputs else []
    return [b.residual(body, shortcut), b.nn.relu]


def resnet(b: Builder, groups: int = 1) -> list[Layer]:
    layers = resnet_stem(b, b.width)
    for inputs, outputs, stride in b.stages(3):
        layers += resnet_block(b, inputs, outputs, stride, outputs if groups > 1 else None, groups)
    return layers + b.head(outputs)


def imagenet_resnet(b: Builder, depths: tuple[int, ...], bottleneck: bool) -> list[Layer]:
    layers, inputs = resnet_stem(b, 64), 64
    for stage, depth in enumerate(depths):
        width = 64 << stage
        outputs = 4 * width if bottleneck else width
        for block in range(depth):
            stride = 2 if stage and not block else 1
            layers += resnet_block(b, inputs, outputs, stride, width if bottleneck else None)
            inputs = outputs
    return layers + b.head(inputs, _IMAGENET_CLASSES)


def encoder_decoder(b: Builder) -> list[Layer]:
    widths = [b.width << level for level in range(3)]
    down, up = [], []
    for inputs, outputs in zip([3, *widths], widths, strict=False):
        down += [*b.conv_norm(inputs, outputs, 3, 2), b.nn.relu]
        upsample = b.nn.ConvTranspose(outputs, max(inputs, 16), (4, 4), 2, **b.shared)
        up = [upsample, b.nn.relu, *up]
    return [*down, *up, b.conv(16, CLASSES, 1)]


FAMILIES: dict[str, tuple[Callable[[Builder], list[Layer]], tuple[int, ...]]] = {
    "mobilenet": (mobilenet, (16, 24, 32)),
    "convnext": (convnext, (48, 64, 96)),
    "resnext": (partial(resnet, groups=16), (64, 96, 128)),
    "encoder-decoder": (encoder_decoder, (32, 48, 64)),
    "resnet": (resnet, (32, 48, 64)),
    "large-kernel": (partial(convnext, window=31), (32, 48)),
    "mobilenet-v2": (mobilenet_v2, ()),
    "resnet-18": (partial(imagenet_resnet, depths=(2, 2, 2, 2), bottleneck=False), ()),
    "resnet-50": (partial(imagenet_resnet, depths=(3, 4, 6, 3), bottleneck=True), ()),
}
"""Each family's layers and the widths to draw from. A published layout fixes its own sizes."""


@dataclass(frozen=True)
class Network:
    family: str
    width: int
    depth: int
    batch: int
    image: tuple[int, int]

    @classmethod
    def draw(cls, family: str, seed: int) -> "Network":
        pick = random.Random(f"{family} {seed}").choice
        batch, pixels = pick([(8, 128), (16, 96), (32, 64), (8, 64), (16, 128)])
        widths = FAMILIES[family][1]
        width, depth = (pick(widths), pick((1, 2))) if widths else (0, 0)
        return cls(family, width, depth, batch, (pixels, pixels))

    def build(self, nn: Any, **shared: Any) -> Any:
        return nn.Sequential(*FAMILIES[self.family][0](Builder(nn, self.width, self.depth, shared)))

    def __str__(self) -> str:
        sizes = f" w{self.width} d{self.depth}" if self.width else ""
        return f"{self.family}{sizes}, {(self.batch, *self.image)}"

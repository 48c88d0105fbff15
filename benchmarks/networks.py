"""Families of network, with sizes drawn from a seed and layers from either library."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import jax
from flax import nnx

Layer = Callable[[jax.Array], jax.Array]
CLASSES = 10


class Residual(nnx.Module):
    def __init__(self, body: list[Layer], shortcut: list[Layer]) -> None:
        self.body = nnx.Sequential(*body)
        self.shortcut = nnx.Sequential(*shortcut) if shortcut else None

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.body(x) + (x if self.shortcut is None else self.shortcut(x))


@dataclass
class Builder:
    """Makes layers from one library. ``width`` is the first stage's feature count."""

    nn: ModuleType
    width: int
    depth: int
    rngs: nnx.Rngs

    def conv(self, inputs: int, outputs: int, size: int, stride: int = 1, **options: Any) -> Layer:
        return self.nn.Conv(inputs, outputs, (size, size), stride, rngs=self.rngs, **options)

    def normed(
        self, inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1
    ) -> list[Layer]:
        conv = self.conv(inputs, outputs, size, stride, feature_group_count=groups, use_bias=False)
        return [conv, self.nn.BatchNorm(outputs, rngs=self.rngs)]

    def head(self, features: int) -> list[Layer]:
        return [lambda x: x.mean((1, 2)), nnx.Linear(features, CLASSES, rngs=self.rngs)]

    def stages(self, count: int) -> list[tuple[int, int, int]]:
        """``(inputs, outputs, stride)`` of each block. A stage halves the image."""
        blocks = [(self.width, self.width, 1)] * self.depth
        for stage in range(1, count):
            width = self.width << stage
            blocks += [(width // 2, width, 2), *[(width, width, 1)] * (self.depth - 1)]
        return blocks


def mobilenet(b: Builder) -> list[Layer]:
    layers = [*b.normed(3, b.width, 3, 2), nnx.relu6]
    for inputs, outputs, stride in b.stages(4):
        wide = 4 * inputs
        body = [*b.normed(inputs, wide, 1), nnx.relu6]
        body += [*b.normed(wide, wide, 3, stride, wide), nnx.relu6, *b.normed(wide, outputs, 1)]
        layers += [Residual(body, [])] if stride == 1 else body
    return layers + b.head(outputs)


def convnext(b: Builder, window: int = 7) -> list[Layer]:
    layers = [b.conv(3, b.width, 4, 4)]
    for inputs, outputs, stride in b.stages(3):
        if stride > 1:
            layers += [b.nn.LayerNorm(inputs, rngs=b.rngs), b.conv(inputs, outputs, 2, 2)]
        body = [b.conv(outputs, outputs, window, feature_group_count=outputs)]
        body += [b.nn.LayerNorm(outputs, rngs=b.rngs), b.conv(outputs, 4 * outputs, 1), b.nn.gelu]
        layers.append(Residual([*body, b.conv(4 * outputs, outputs, 1)], []))
    return layers + b.head(outputs)


def resnet(b: Builder, groups: int = 1) -> list[Layer]:
    pool = partial(b.nn.max_pool, window_shape=(3, 3), strides=(2, 2), padding="SAME")
    layers = [*b.normed(3, b.width, 7, 2), nnx.relu, pool]
    for inputs, outputs, stride in b.stages(3):
        if groups == 1:
            body = [*b.normed(inputs, outputs, 3, stride), nnx.relu, *b.normed(outputs, outputs, 3)]
        else:
            body = [*b.normed(inputs, outputs, 1), nnx.relu]
            body += [*b.normed(outputs, outputs, 3, stride, groups), nnx.relu]
            body += b.normed(outputs, outputs, 1)
        shortcut = b.normed(inputs, outputs, 1, stride) if stride > 1 else []
        layers += [Residual(body, shortcut), nnx.relu]
    return layers + b.head(outputs)


def encoder_decoder(b: Builder) -> list[Layer]:
    widths = [b.width << level for level in range(3)]
    down, up = [], []
    for inputs, outputs in zip([3, *widths], widths, strict=False):
        down += [*b.normed(inputs, outputs, 3, 2), nnx.relu]
        upsample = b.nn.ConvTranspose(outputs, max(inputs, 16), (4, 4), (2, 2), rngs=b.rngs)
        up = [upsample, nnx.relu, *up]
    return [*down, *up, b.conv(16, CLASSES, 1)]


FAMILIES: dict[str, tuple[Callable[[Builder], list[Layer]], tuple[int, ...]]] = {
    "mobilenet": (mobilenet, (16, 24, 32)),
    "convnext": (convnext, (48, 64, 96)),
    "resnext": (partial(resnet, groups=16), (64, 96, 128)),
    "encoder-decoder": (encoder_decoder, (32, 48, 64)),
    "resnet": (resnet, (32, 48, 64)),
    "large-kernel": (partial(convnext, window=31), (32, 48)),
}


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
        return cls(family, pick(FAMILIES[family][1]), pick((1, 2)), batch, (pixels, pixels))

    def build(self, nn: ModuleType) -> nnx.Module:
        builder = Builder(nn, self.width, self.depth, nnx.Rngs(0))
        return nnx.Sequential(*FAMILIES[self.family][0](builder))

    def __str__(self) -> str:
        return f"{self.family} w{self.width} d{self.depth}, {(self.batch, *self.image)}"

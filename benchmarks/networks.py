"""Families of network, with sizes drawn from a seed and layers from Flax, ours or PyTorch."""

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
    def __init__(self, body: Layer, shortcut: Layer | None) -> None:
        self.body, self.shortcut = body, shortcut

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.body(x) + (x if self.shortcut is None else self.shortcut(x))


def average_pixels(x: jax.Array) -> jax.Array:
    return x.mean((1, 2))


@dataclass
class Builder:
    """Makes layers from one library. ``width`` is the first stage's feature count."""

    nn: ModuleType
    width: int
    depth: int
    shared: dict[str, Any]
    """What every layer with parameters is given."""

    def residual(self, body: list[Layer], shortcut: list[Layer]) -> Layer:
        branches = self.nn.Sequential(*body), self.nn.Sequential(*shortcut) if shortcut else None
        return getattr(self.nn, "Residual", Residual)(*branches)

    def conv(self, inputs: int, outputs: int, size: int, stride: int = 1, **options: Any) -> Layer:
        return self.nn.Conv(inputs, outputs, (size, size), stride, **self.shared, **options)

    def conv_norm(
        self, inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1
    ) -> list[Layer]:
        conv = self.conv(inputs, outputs, size, stride, feature_group_count=groups, use_bias=False)
        return [conv, self.nn.BatchNorm(outputs, **self.shared)]

    def head(self, features: int) -> list[Layer]:
        return [
            getattr(self.nn, "average_pixels", average_pixels),
            self.nn.Linear(features, CLASSES, **self.shared),
        ]

    def stages(self, count: int) -> list[tuple[int, int, int]]:
        """``(inputs, outputs, stride)`` of each block. A stage halves the image."""
        blocks = [(self.width, self.width, 1)] * self.depth
        for stage in range(1, count):
            width = self.width << stage
            blocks += [(width // 2, width, 2), *[(width, width, 1)] * (self.depth - 1)]
        return blocks


def mobilenet(b: Builder) -> list[Layer]:
    layers = [*b.conv_norm(3, b.width, 3, 2), b.nn.relu6]
    for inputs, outputs, stride in b.stages(4):
        wide = 4 * inputs
        body = [*b.conv_norm(inputs, wide, 1), b.nn.relu6]
        body += [
            *b.conv_norm(wide, wide, 3, stride, wide),
            b.nn.relu6,
            *b.conv_norm(wide, outputs, 1),
        ]
        layers += [b.residual(body, [])] if stride == 1 else body
    return layers + b.head(outputs)


def convnext(b: Builder, window: int = 7) -> list[Layer]:
    layers = [b.conv(3, b.width, 4, 4)]
    for inputs, outputs, stride in b.stages(3):
        if stride > 1:
            layers += [b.nn.LayerNorm(inputs, **b.shared), b.conv(inputs, outputs, 2, 2)]
        body = [b.conv(outputs, outputs, window, feature_group_count=outputs)]
        body += [b.nn.LayerNorm(outputs, **b.shared), b.conv(outputs, 4 * outputs, 1), b.nn.gelu]
        layers.append(b.residual([*body, b.conv(4 * outputs, outputs, 1)], []))
    return layers + b.head(outputs)


def resnet(b: Builder, groups: int = 1) -> list[Layer]:
    pool = partial(b.nn.max_pool, window_shape=(3, 3), strides=(2, 2), padding="SAME")
    layers = [*b.conv_norm(3, b.width, 7, 2), b.nn.relu, pool]
    for inputs, outputs, stride in b.stages(3):
        if groups == 1:
            body = [
                *b.conv_norm(inputs, outputs, 3, stride),
                b.nn.relu,
                *b.conv_norm(outputs, outputs, 3),
            ]
        else:
            body = [*b.conv_norm(inputs, outputs, 1), b.nn.relu]
            body += [*b.conv_norm(outputs, outputs, 3, stride, groups), b.nn.relu]
            body += b.conv_norm(outputs, outputs, 1)
        shortcut = b.conv_norm(inputs, outputs, 1, stride) if stride > 1 else []
        layers += [b.residual(body, shortcut), b.nn.relu]
    return layers + b.head(outputs)


def encoder_decoder(b: Builder) -> list[Layer]:
    widths = [b.width << level for level in range(3)]
    down, up = [], []
    for inputs, outputs in zip([3, *widths], widths, strict=False):
        down += [*b.conv_norm(inputs, outputs, 3, 2), b.nn.relu]
        upsample = b.nn.ConvTranspose(outputs, max(inputs, 16), (4, 4), (2, 2), **b.shared)
        up = [upsample, b.nn.relu, *up]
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

    def build(self, nn: ModuleType, dtype: str | None = None) -> Any:
        builder = Builder(nn, self.width, self.depth, {"dtype": dtype, "rngs": nnx.Rngs(0)})
        return nn.Sequential(*FAMILIES[self.family][0](builder))

    def __str__(self) -> str:
        return f"{self.family} w{self.width} d{self.depth}, {(self.batch, *self.image)}"

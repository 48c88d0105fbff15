"""PyTorch's layers under NNX's names.

Each layer does the same work as Flax's. Where ``"SAME"`` pads unevenly, it pads evenly.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

relu, relu6 = functional.relu, functional.relu6


class Function(nn.Module):
    def __init__(self, function: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.function(x)


class Residual(nn.Module):
    def __init__(self, body: nn.Module, shortcut: nn.Module | None) -> None:
        super().__init__()
        self.body, self.shortcut = body, shortcut or nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.body(x) + self.shortcut(x)


def Sequential(*layers: Any) -> nn.Module:
    return nn.Sequential(*(x if isinstance(x, nn.Module) else Function(x) for x in layers))


def Conv(
    inputs: int, outputs: int, window: tuple[int, ...], stride: Any = 1, **options: Any
) -> Any:
    dilation = options.get("kernel_dilation", 1)
    padding = [(size - 1) * dilation // 2 * (size > stride) for size in window]
    shared = {
        "groups": options.get("feature_group_count", 1),
        "bias": options.get("use_bias", True),
    }
    kind = getattr(nn, f"Conv{len(window)}d")
    return kind(inputs, outputs, window, stride, tuple(padding), dilation, **shared)


def ConvTranspose(
    inputs: int, outputs: int, window: tuple[int, ...], stride: int, padding: str = "SAME", **_: Any
) -> nn.Module:
    cropped = tuple((size - stride) // 2 * (padding == "SAME") for size in window)
    return getattr(nn, f"ConvTranspose{len(window)}d")(inputs, outputs, window, stride, cropped)


def BatchNorm(features: int, **_: Any) -> nn.Module:
    return nn.BatchNorm2d(features)


def LayerNorm(features: int, **_: Any) -> nn.Module:
    return Sequential(
        lambda x: x.permute(0, 2, 3, 1), nn.LayerNorm(features), lambda x: x.permute(0, 3, 1, 2)
    )


def Linear(inputs: int, outputs: int, **_: Any) -> nn.Module:
    return nn.Linear(inputs, outputs)


def gelu(x: torch.Tensor) -> torch.Tensor:
    return functional.gelu(x)  # the exact one, which in PyTorch is the faster


def average_pixels(x: torch.Tensor) -> torch.Tensor:
    return x.mean((2, 3))


def max_pool(x: torch.Tensor, window_shape: Any, strides: Any, padding: str) -> torch.Tensor:
    return functional.max_pool2d(
        x, window_shape, strides, window_shape[0] // 2 * (padding == "SAME")
    )


def avg_pool(x: torch.Tensor, window_shape: Any, strides: Any, padding: str) -> torch.Tensor:
    return functional.avg_pool2d(
        x, window_shape, strides, window_shape[0] // 2 * (padding == "SAME")
    )


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.up = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.down = nn.Linear(width, width)
        wide = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), *wide)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.up(x).unflatten(-1, (self.heads, -1)).transpose(1, 2).chunk(3, -1)
        mixed = functional.scaled_dot_product_attention(*parts, is_causal=True)
        x = x + self.down(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, vocabulary: int, context: int, width: int, depth: int, heads: int) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(vocabulary, width))
        self.positions = nn.Parameter(0.02 * torch.randn(context, width))
        self.body = nn.Sequential(*(Block(width, heads) for _ in range(depth)), nn.LayerNorm(width))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = functional.embedding(tokens, self.tokens) + self.positions
        return (self.body(x) @ self.tokens.T).flatten(0, 1)

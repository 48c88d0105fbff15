"""Describes single layers that any library can build.

Peer processes import this too, so it must not import JAX.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any


@dataclass(frozen=True)
class Conv:
    window: tuple[int, ...]
    stride: int = 1
    outputs: int | None = None
    """By default, ``multiplier`` times the inputs."""
    multiplier: int = 1
    group_width: int | None = None
    transposed: bool = False
    padding: str = "SAME"
    kernel_dilation: int = 1
    use_bias: bool = True

    def build(self, nn: Any, inputs: int, **shared: Any) -> Any:
        groups = {"feature_group_count": inputs // self.group_width} if self.group_width else {}
        return (nn.ConvTranspose if self.transposed else nn.Conv)(
            inputs,
            self.outputs or self.multiplier * inputs,
            self.window,
            self.stride,
            padding=self.padding,
            kernel_dilation=self.kernel_dilation,
            use_bias=self.use_bias,
            **groups,
            **shared,
        )


@dataclass(frozen=True)
class Pool:
    name: str
    window: int
    stride: int
    padding: str = "VALID"

    def build(self, nn: Any, inputs: int, **_: Any) -> Any:
        sizes = {"window_shape": (self.window,) * 2, "strides": (self.stride,) * 2}
        return nn.Sequential(partial(getattr(nn, self.name), padding=self.padding, **sizes))


class BatchNorm:
    def build(self, nn: Any, inputs: int, **shared: Any) -> Any:
        return nn.BatchNorm(inputs, **shared)


LayerConfig = Conv | Pool | BatchNorm

"""How a window slides along one spatial dimension."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import jax
from jax import lax

from flax_xla_ops._core.arguments import IntPairs
from flax_xla_ops._core.shapes import ceil_div, is_static, unravel_index

PADDINGS = ("SAME", "SAME_LOWER", "VALID")


@dataclass(frozen=True)
class WindowDim:
    """Output ``o`` reads, at tap ``t``, position ``o*stride + t*dilation - low``.

    Input ``i`` lies at position ``i*input_dilation``. Every other position is padding.
    """

    size: int
    window: int
    out: int
    stride: int = 1
    dilation: int = 1
    input_dilation: int = 1
    low: int = 0

    @classmethod
    def padded(
        cls,
        size: int,
        window: int,
        padding: tuple[int, int],
        stride: int,
        dilation: int,
        input_dilation: int = 1,
    ) -> "WindowDim":
        """As many windows as fit, in lax's terms."""
        room = dilated_size(size, input_dilation) + sum(padding) - dilated_size(window, dilation)
        out = jax.core.max_dim(room // stride + 1, 0)
        return cls(size, window, out, stride, dilation, input_dilation, padding[0])

    @property
    def span(self) -> int:
        """How many positions one window covers."""
        return dilated_size(self.window, self.dilation)

    @property
    def high(self) -> int:
        """The padding after the input that the last window reads, or minus the excess."""
        reach = (self.out - 1) * self.stride + self.span
        return reach - self.low - dilated_size(self.size, self.input_dilation)

    @property
    def period(self) -> int:
        """After how many outputs the same taps meet inputs again."""
        return self.input_dilation // math.gcd(self.input_dilation, self.stride)

    @property
    def phases(self) -> int:
        """How many outputs of a period there are."""
        return min(self.period, self.out)

    @property
    def advance(self) -> int:
        """How many inputs one period moves on by."""
        return self.stride // math.gcd(self.input_dilation, self.stride)

    def inputs_read(self) -> range:
        """The inputs that the windows cover; those outside ``size`` are padding."""
        first = ceil_div(-self.low, self.input_dilation)
        last = self.size - 1 + self.high // self.input_dilation
        return range(first, max(first, last) + 1)

    def within(self, inputs: range) -> "WindowDim":
        """The same windows, over an array that holds only ``inputs``."""
        low = self.low + inputs.start * self.input_dilation
        return replace(self, size=len(inputs), low=low)

    def by_window(self) -> "WindowDim":
        """The same reads, with outputs and taps in each other's place."""
        return replace(
            self, window=self.out, out=self.window, stride=self.dilation, dilation=self.stride
        )

    def transposed(self) -> "WindowDim":
        """The windows that carry cotangents back. Their taps run in reverse."""
        return replace(
            self,
            size=self.out,
            out=self.size,
            stride=self.input_dilation,
            input_dilation=self.stride,
            low=self.span - 1 - self.low,
        )


WindowDims: TypeAlias = tuple[WindowDim, ...]


def dilated_size(size: int, dilation: int) -> int:
    """The length of ``size`` elements that lie ``dilation`` apart."""
    return 0 if size == 0 else (size - 1) * dilation + 1


def tap_count(window_dims: WindowDims) -> int:
    return math.prod(window_dim.window for window_dim in window_dims)


def resolve_padding(
    padding: str | IntPairs,
    sizes: Sequence[int],
    spans: Sequence[int],
    strides: Sequence[int],
) -> IntPairs:
    """Turns a name from ``PADDINGS`` into pairs."""
    if not isinstance(padding, str):
        return padding
    pairs = lax.padtype_to_pads(sizes, spans, strides, padding)
    return tuple((_plain(low), _plain(high)) for low, high in pairs)


def check_window_fits(
    name: str, sizes: Sequence[int], spans: Sequence[int], padding: IntPairs
) -> None:
    """Refuses a window that fits nowhere, which lax answers with an empty array."""
    padded = [size + low + high for size, (low, high) in zip(sizes, padding, strict=True)]
    for size, room, span in zip(sizes, padded, spans, strict=True):
        if size != 0 and is_static(room, span) and room < span:
            raise ValueError(
                f"{name} covers {tuple(spans)} positions, but with padding {padding} "
                f"the input has only {tuple(padded)}. "
                "Use a smaller window, more padding or a larger input."
            )


def _plain(size: int) -> int:
    return int(size) if is_static(size) else size


def channels_last(rank: int) -> lax.ConvDimensionNumbers:
    """``("NHWC", "HWIO", "NHWC")`` for ``rank`` spatial dimensions."""
    activations = (0, rank + 1, *range(1, rank + 1))
    return lax.ConvDimensionNumbers(activations, (rank + 1, rank, *range(rank)), activations)


def sliding_dims(window_dims: WindowDims) -> list[int]:
    """The dimensions along which an output reads anything but the input at its own place."""
    return [
        dim
        for dim, window_dim in enumerate(window_dims)
        if window_dim != WindowDim(window_dim.size, 1, window_dim.size)
    ]


def spatial_dims(x: jax.Array, window_dims: WindowDims) -> range:
    return range(x.ndim - 1 - len(window_dims), x.ndim - 1)


def tap_offsets(index: Any, window_dims: WindowDims) -> list[Any]:
    """The position in the window of tap ``index``, counted in row-major order."""
    return unravel_index(index, [window_dim.window for window_dim in window_dims])

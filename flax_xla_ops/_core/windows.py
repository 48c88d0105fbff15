"""The geometry of sliding windows, which convolutions, pools and window reductions share.

A *tap* is one position within the window: a 3x3 window has nine. Arrays are channels-last,
``[*batch, *spatial, channels]``.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import jax
from jax import lax

from flax_xla_ops._core import compat
from flax_xla_ops._core.arguments import IntPairs
from flax_xla_ops._core.shapes import Index, ceil_div, is_static, unravel_index

PADDINGS = ("SAME", "SAME_LOWER", "VALID")


@dataclass(frozen=True)
class WindowDim:
    """How a window slides along one spatial dimension.

    Input ``i`` sits at position ``i * input_dilation``, and every other position is padding.
    At tap ``t``, output ``o`` reads position ``o * stride + t * dilation - low``.

    Attributes:
        size: The number of inputs.
        window: The number of taps.
        out: The number of outputs.
        stride: The distance between windows.
        dilation: The distance between taps: lax's ``rhs_dilation``.
        input_dilation: The distance between inputs: lax's ``lhs_dilation``.
        low: The padding before the first input. Negative padding crops.
    """

    size: int
    window: int
    out: int
    stride: int = 1
    dilation: int = 1
    input_dilation: int = 1
    low: int = 0

    @classmethod
    def from_padding(
        cls,
        size: int,
        window: int,
        padding: tuple[int, int],
        stride: int,
        dilation: int,
        input_dilation: int = 1,
    ) -> "WindowDim":
        """Returns the geometry with as many outputs as fit in ``(low, high)`` padding, as lax."""
        slack = dilated_size(size, input_dilation) + sum(padding) - dilated_size(window, dilation)
        out = compat.max_dim(slack // stride + 1, 0)
        return cls(size, window, out, stride, dilation, input_dilation, padding[0])

    @property
    def span(self) -> int:
        """The number of positions from a window's first tap to its last, inclusive."""
        return dilated_size(self.window, self.dilation)

    @property
    def high(self) -> int:
        """The padding after the input that the last window needs. It is negative if it crops."""
        covered = (self.out - 1) * self.stride + self.span
        return covered - self.low - dilated_size(self.size, self.input_dilation)

    @property
    def period(self) -> int:
        """The number of outputs after which the same taps land on inputs again.

        It is 1 unless the input is dilated. The outputs within one period are its *phases*.
        """
        return self.input_dilation // math.gcd(self.input_dilation, self.stride)

    @property
    def num_phases(self) -> int:
        """The number of phases that occur, which is less than ``period`` if outputs are few."""
        return min(self.period, self.out)

    @property
    def inputs_per_period(self) -> int:
        """The number of inputs by which the window advances in one period."""
        return self.stride // math.gcd(self.input_dilation, self.stride)

    def input_range(self) -> range:
        """Returns the inputs that the windows cover. Those outside ``range(size)`` are padding."""
        first = ceil_div(-self.low, self.input_dilation)
        last = self.size - 1 + self.high // self.input_dilation
        return range(first, max(first, last) + 1)

    def over_inputs(self, inputs: range) -> "WindowDim":
        """Returns the same windows, over an array that is cropped or padded to ``inputs``."""
        low = self.low + inputs.start * self.input_dilation
        return replace(self, size=len(inputs), low=low)

    def swap_outputs_and_taps(self) -> "WindowDim":
        """Returns the same reads with outputs and taps exchanged, as in a kernel gradient."""
        return replace(
            self, window=self.out, out=self.window, stride=self.dilation, dilation=self.stride
        )

    def transposed(self) -> "WindowDim":
        """Returns the geometry of the input gradient, whose taps are in reverse order."""
        return replace(
            self,
            size=self.out,
            out=self.size,
            stride=self.input_dilation,
            input_dilation=self.stride,
            low=self.span - 1 - self.low,
        )


WindowDims: TypeAlias = tuple[WindowDim, ...]
"""The geometry along each spatial dimension."""


def dilated_size(size: int, dilation: int) -> int:
    """Returns the length that ``size`` elements take up when they are ``dilation`` apart."""
    return 0 if size == 0 else (size - 1) * dilation + 1


def tap_count(window_dims: WindowDims) -> int:
    """Returns the number of taps in the whole window."""
    return math.prod(window_dim.window for window_dim in window_dims)


def tap_offsets(index: Index, window_dims: WindowDims) -> list[Index]:
    """Returns the coordinates within the window of tap ``index``, counted in row-major order."""
    return unravel_index(index, [window_dim.window for window_dim in window_dims])


def spatial_dims(x: jax.Array, window_dims: WindowDims) -> range:
    """Returns the spatial dimensions of ``x``, which is ``[*batch, *spatial, channels]``."""
    return range(x.ndim - 1 - len(window_dims), x.ndim - 1)


def sliding_dims(window_dims: WindowDims) -> list[int]:
    """Returns the dimensions along which the window does more than copy input ``i`` to ``i``."""
    return [
        dim
        for dim, window_dim in enumerate(window_dims)
        if window_dim != WindowDim(window_dim.size, window=1, out=window_dim.size)
    ]


def channels_last(rank: int) -> lax.ConvDimensionNumbers:
    """Returns the dimension numbers ``("NHWC", "HWIO", "NHWC")`` for any spatial ``rank``."""
    activations = (0, rank + 1, *range(1, rank + 1))
    return lax.ConvDimensionNumbers(activations, (rank + 1, rank, *range(rank)), activations)


def resolve_padding(
    padding: str | IntPairs, sizes: Sequence[int], spans: Sequence[int], strides: Sequence[int]
) -> IntPairs:
    """Converts a name from ``PADDINGS`` to ``(low, high)`` pairs. Pairs are returned unchanged."""
    if not isinstance(padding, str):
        return padding
    pairs = lax.padtype_to_pads(sizes, spans, strides, padding)
    return tuple((_to_int_if_static(low), _to_int_if_static(high)) for low, high in pairs)


def _to_int_if_static(size: int) -> int:
    return int(size) if is_static(size) else size


def check_window_fits(
    name: str, sizes: Sequence[int], spans: Sequence[int], padding: IntPairs
) -> None:
    """Checks that the window fits in the padded input, where lax would return an empty array."""
    padded_sizes = [size + low + high for size, (low, high) in zip(sizes, padding, strict=True)]
    for size, padded_size, span in zip(sizes, padded_sizes, spans, strict=True):
        if size != 0 and is_static(padded_size, span) and padded_size < span:
            raise ValueError(
                f"{name} covers {tuple(spans)} positions, but with padding {padding} "
                f"the input has only {tuple(padded_sizes)}. "
                "Use a smaller window, more padding or a larger input."
            )

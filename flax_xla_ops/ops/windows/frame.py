"""Pads an array so that every window lies inside it, on one device or many.

While tracing, nobody can see which dimensions XLA will split. Padding a split
dimension and slicing taps from it would move each shard's edge once for every tap.
So on a mesh the rows are first cut into one *band* for each device, and each band
gets a copy of the rows that it needs from its neighbours. Bands then act as more
examples: the only traffic is that one exchange, as in XLA's own convolution.
"""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from flax_xla_ops._core.mesh import WHOLE, Split, keep_whole
from flax_xla_ops.ops.windows.axis import Axes, Axis, ceil_div
from flax_xla_ops.ops.windows.taps import spatial_dims


@dataclass(frozen=True)
class Frame:
    """The padded form of a windowed op: ``[*batch, *bands, *spatial, channels]``."""

    whole: Axes
    bands: tuple[int, ...]
    band: Axes
    gathered: tuple[int, ...]
    """Axes that XLA may have split, but that bands would not help."""

    @classmethod
    def of(cls, axes: Axes, split: Split = WHOLE) -> "Frame":
        # Cutting the last axis too would shorten the rows that are vectorised along.
        cut = max(1, len(axes) - 1)
        parts = [_cut(a, split if d < cut else WHOLE) for d, a in enumerate(axes)]
        bands = tuple(count for count, _ in parts)
        gathered = [d for d, a in enumerate(axes[:cut]) if bands[d] == 1 and a.window > 1]
        band = tuple(axis for _, axis in parts)
        return cls(axes, bands, band, tuple(gathered) if split != WHOLE else ())

    @property
    def axes(self) -> Axes:
        """The windows over a framed input. None of them reads outside it."""
        return tuple(axis.within(axis.inputs_read()) for axis in self.band)

    def gather(self, x: jax.Array) -> jax.Array:
        """Brings together the rows of the ``gathered`` axes. ``inputs`` begins with this."""
        for d in self.gathered:
            x = keep_whole(x, spatial_dims(x, self.whole)[d])
        return x

    def inputs(self, x: jax.Array, fill: ArrayLike = 0) -> jax.Array:
        """Frames an input, with ``fill`` as its padding."""
        fill = jnp.asarray(fill, x.dtype)
        x, first = self.gather(x), spatial_dims(x, self.whole).start
        for done, (d, count) in enumerate(self._banded):
            x = _split(x, first + done + d, count, self.band[d].size, fill)
            x = _with_halo(x, first + done + d, self.band[d].inputs_read(), fill)
            x = jnp.moveaxis(x, first + done + d, first + done)
        for dim, count, axis in zip(
            spatial_dims(x, self.whole), self.bands, self.band, strict=True
        ):
            if count == 1:
                x = select_rows(x, dim, axis.inputs_read(), fill)
        return x

    def outputs(self, y: jax.Array) -> jax.Array:
        """Frames an array shaped like the output."""
        first = spatial_dims(y, self.whole).start
        for done, (d, count) in enumerate(self._banded):
            y = _split(y, first + done + d, count, self.band[d].out, 0)
            y = jnp.moveaxis(y, first + done + d, first + done)
        return y

    def restore(self, y: jax.Array) -> jax.Array:
        """Undoes ``outputs``."""
        for d, _ in reversed(self._banded):
            first = spatial_dims(y, self.whole).start - 1
            y = lax.collapse(jnp.moveaxis(y, first, first + d), first + d, first + d + 2)
        for dim, axis in zip(spatial_dims(y, self.whole), self.whole, strict=True):
            y = lax.slice_in_dim(y, 0, axis.out, axis=dim)
        return y

    @property
    def _banded(self) -> list[tuple[int, int]]:
        return [(d, count) for d, count in enumerate(self.bands) if count > 1]


def _cut(axis: Axis, split: Split) -> tuple[int, Axis]:
    """How many bands to make, and one band's geometry, in whole periods."""
    needed, present = ceil_div(axis.out, axis.period), ceil_div(axis.size, axis.advance)
    periods = max(needed, present)
    bands = split.devices if periods % split.devices == 0 else split.by_one_axis
    pointwise = axis.window == axis.input_dilation == 1
    # Bands compute an output for every input, and copy their neighbours' rows.
    wasteful = 2 * needed < present or axis.span - axis.stride >= axis.size * axis.input_dilation
    if bands == 1 or periods < bands or needed == 1 or pointwise or wasteful:
        return 1, replace(axis, out=needed * axis.phases)
    each = ceil_div(periods, bands)
    return bands, replace(axis, size=each * axis.advance, out=each * axis.period)


def select_rows(x: jax.Array, dim: int, rows: range, fill: ArrayLike = 0) -> jax.Array:
    """``x[rows]`` along ``dim``, where rows outside ``x`` are ``fill``."""
    if rows == range(x.shape[dim]):
        return x
    config = [(0, 0, 0)] * x.ndim
    config[dim] = (-rows.start, rows.stop - x.shape[dim], 0)
    return lax.pad(x, jnp.asarray(fill, x.dtype), config)


def _split(x: jax.Array, dim: int, bands: int, rows: int, fill: ArrayLike) -> jax.Array:
    x = select_rows(x, dim, range(bands * rows), fill)
    return x.reshape(*x.shape[:dim], bands, rows, *x.shape[dim + 1 :])


def _with_halo(x: jax.Array, dim: int, rows: range, fill: ArrayLike) -> jax.Array:
    """Gives each band along ``dim`` the ``rows`` counted from its own first row."""
    bands, height = x.shape[dim : dim + 2]

    def neighbour(x: jax.Array, side: int) -> jax.Array:
        # The barrier keeps XLA from merging two hops into one that moves both bands.
        return select_rows(lax.optimization_barrier(x), dim, range(side, side + bands), fill)

    moved = {0: x}

    def rows_of(hop: int, start: int, stop: int) -> jax.Array:
        if hop in moved:
            return lax.slice_in_dim(moved[hop], start, stop, axis=dim + 1)
        side = 1 if hop > 0 else -1
        for nearer in range(side, hop, side):
            if nearer not in moved:
                moved[nearer] = neighbour(moved[nearer - side], side)
        piece = neighbour(rows_of(hop - side, start, stop), side)
        if stop - start == height:
            moved[hop] = piece
        return piece

    pieces = [
        rows_of(hop, max(rows.start - hop * height, 0), min(rows.stop - hop * height, height))
        for hop in range(rows.start // height, ceil_div(rows.stop, height))
    ]
    return lax.concatenate(pieces, dim + 1)

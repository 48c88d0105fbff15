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

from flax_xla_ops._core.meshes import constrain_unsharded
from flax_xla_ops._core.shapes import ceil_div
from flax_xla_ops._core.windows import WindowDim, WindowDims, spatial_dims
from flax_xla_ops._lowering.partitioning import UNPARTITIONED, AutoPartitioning


@dataclass(frozen=True)
class HaloTiling:
    """The padded form of a windowed op: ``[*batch, *bands, *spatial, channels]``."""

    whole: WindowDims
    bands: tuple[int, ...]
    band: WindowDims
    gathered: tuple[int, ...]
    """Axes that XLA may have split, but that bands would not help."""

    @classmethod
    def of(
        cls, window_dims: WindowDims, partitioning: AutoPartitioning = UNPARTITIONED
    ) -> "HaloTiling":
        # Cutting the last axis too would shorten the rows that are vectorised along.
        cut = max(1, len(window_dims) - 1)
        parts = [
            _cut(a, partitioning if d < cut else UNPARTITIONED) for d, a in enumerate(window_dims)
        ]
        bands = tuple(count for count, _ in parts)
        gathered = [d for d, a in enumerate(window_dims[:cut]) if bands[d] == 1 and a.window > 1]
        band = tuple(window_dim for _, window_dim in parts)
        return cls(
            window_dims, bands, band, tuple(gathered) if partitioning != UNPARTITIONED else ()
        )

    @property
    def window_dims(self) -> WindowDims:
        """The windows over a framed input. None of them reads outside it."""
        return tuple(window_dim.within(window_dim.inputs_read()) for window_dim in self.band)

    def gather(self, x: jax.Array) -> jax.Array:
        """Brings together the rows of the ``gathered`` axes. ``inputs`` begins with this."""
        for d in self.gathered:
            x = constrain_unsharded(x, spatial_dims(x, self.whole)[d])
        return x

    def inputs(self, x: jax.Array, fill: ArrayLike = 0) -> jax.Array:
        """Frames an input, with ``fill`` as its padding."""
        fill = jnp.asarray(fill, x.dtype)
        x, first = self.gather(x), spatial_dims(x, self.whole).start
        for done, (d, count) in enumerate(self._banded):
            x = _split(x, first + done + d, count, self.band[d].size, fill)
            x = _with_halo(x, first + done + d, self.band[d].inputs_read(), fill)
            x = jnp.moveaxis(x, first + done + d, first + done)
        for dim, count, window_dim in zip(
            spatial_dims(x, self.whole), self.bands, self.band, strict=True
        ):
            if count == 1:
                x = select_rows(x, dim, window_dim.inputs_read(), fill)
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
        for dim, window_dim in zip(spatial_dims(y, self.whole), self.whole, strict=True):
            y = lax.slice_in_dim(y, 0, window_dim.out, axis=dim)
        return y

    @property
    def _banded(self) -> list[tuple[int, int]]:
        return [(d, count) for d, count in enumerate(self.bands) if count > 1]


def _cut(window_dim: WindowDim, partitioning: AutoPartitioning) -> tuple[int, WindowDim]:
    """How many bands to make, and one band's geometry, in whole periods."""
    needed, present = (
        ceil_div(window_dim.out, window_dim.period),
        ceil_div(window_dim.size, window_dim.advance),
    )
    periods = max(needed, present)
    bands = (
        partitioning.devices if periods % partitioning.devices == 0 else partitioning.by_one_axis
    )
    pointwise = window_dim.window == window_dim.input_dilation == 1
    # Bands compute an output for every input, and copy their neighbours' rows.
    wasteful = (
        2 * needed < present
        or window_dim.span - window_dim.stride >= window_dim.size * window_dim.input_dilation
    )
    if bands == 1 or periods < bands or needed == 1 or pointwise or wasteful:
        return 1, replace(window_dim, out=needed * window_dim.phases)
    each = ceil_div(periods, bands)
    return bands, replace(window_dim, size=each * window_dim.advance, out=each * window_dim.period)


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

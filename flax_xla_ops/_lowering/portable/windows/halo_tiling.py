"""Pads an array so that every window lies inside it, on one device or many.

Which dimensions XLA will shard cannot be known while tracing. Padding a sharded dimension and
slicing taps from it would send each shard's edge once for every tap. So on a mesh the rows are
first split into one *band* for each device, and each band gets a *halo*: a copy of the rows that
it needs from its neighbours. Bands then act as more examples, and the only traffic is that one
exchange, as in XLA's own convolution.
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
    """Converts a windowed op's arrays to and from ``[*batch, *bands, *spatial, channels]``.

    A spatial dimension with only one band adds no dimension to ``bands``.

    Attributes:
        full_dims: The geometry of the full array.
        band_counts: The number of bands along each spatial dimension.
        band_dims: The geometry of one band, before it gets its halo.
        gathered_dims: The spatial dimensions that XLA may have sharded, but that bands would
            not help.
    """

    full_dims: WindowDims
    band_counts: tuple[int, ...]
    band_dims: WindowDims
    gathered_dims: tuple[int, ...]

    @classmethod
    def plan(cls, window_dims: WindowDims, partitioning: AutoPartitioning) -> "HaloTiling":
        """Chooses the bands for this geometry and mesh."""
        # Splitting the last dimension too would shorten the rows that are vectorised along.
        num_splittable = max(1, len(window_dims) - 1)
        bands = [
            _choose_bands(window_dim, partitioning if d < num_splittable else UNPARTITIONED)
            for d, window_dim in enumerate(window_dims)
        ]
        counts = tuple(count for count, _ in bands)
        gathered = tuple(
            d
            for d, window_dim in enumerate(window_dims[:num_splittable])
            if partitioning != UNPARTITIONED and counts[d] == 1 and window_dim.window > 1
        )
        return cls(window_dims, counts, tuple(band for _, band in bands), gathered)

    @property
    def window_dims(self) -> WindowDims:
        """The geometry over a tiled input. No window reads outside it."""
        return tuple(band.over_inputs(band.input_range()) for band in self.band_dims)

    def all_gather(self, x: jax.Array) -> jax.Array:
        """Makes ``gathered_dims`` unsharded. This is the first step of ``tile_input``."""
        for d in self.gathered_dims:
            x = constrain_unsharded(x, spatial_dims(x, self.full_dims)[d])
        return x

    def tile_input(self, x: jax.Array, fill: ArrayLike = 0) -> jax.Array:
        """Tiles an input: splits it into bands with halos, and pads it with ``fill``."""
        fill = jnp.asarray(fill, x.dtype)
        x, first = self.all_gather(x), spatial_dims(x, self.full_dims).start
        for position, (d, count) in enumerate(self._split_dims, first):
            x = _split_into_bands(x, position + d, count, self.band_dims[d].size, fill)
            x = _add_halos(x, position + d, self.band_dims[d].input_range(), fill)
            x = jnp.moveaxis(x, position + d, position)
        for d, dim in enumerate(spatial_dims(x, self.full_dims)):
            if self.band_counts[d] == 1:
                x = pad_or_crop(x, dim, self.band_dims[d].input_range(), fill)
        return x

    def tile_output(self, y: jax.Array) -> jax.Array:
        """Tiles an array shaped like the output, such as a cotangent. It gets no halos."""
        first = spatial_dims(y, self.full_dims).start
        for position, (d, count) in enumerate(self._split_dims, first):
            y = _split_into_bands(y, position + d, count, self.band_dims[d].out, 0)
            y = jnp.moveaxis(y, position + d, position)
        return y

    def untile_output(self, y: jax.Array) -> jax.Array:
        """Merges the bands of a tiled output, and crops it. It undoes ``tile_output``."""
        for d, _ in reversed(self._split_dims):
            position = spatial_dims(y, self.full_dims).start - 1
            y = jnp.moveaxis(y, position, position + d)
            y = lax.collapse(y, position + d, position + d + 2)
        for dim, window_dim in zip(spatial_dims(y, self.full_dims), self.full_dims, strict=True):
            y = lax.slice_in_dim(y, 0, window_dim.out, axis=dim)
        return y

    @property
    def _split_dims(self) -> list[tuple[int, int]]:
        """Each spatial dimension that has several bands, and their number."""
        return [(d, count) for d, count in enumerate(self.band_counts) if count > 1]


def pad_or_crop(x: jax.Array, dim: int, rows: range, fill: ArrayLike = 0) -> jax.Array:
    """Returns the ``rows`` of ``x`` along ``dim``, with ``fill`` for those out of bounds."""
    if rows == range(x.shape[dim]):
        return x
    config = [(0, 0, 0)] * x.ndim
    config[dim] = (-rows.start, rows.stop - x.shape[dim], 0)
    return lax.pad(x, jnp.asarray(fill, x.dtype), config)


def _choose_bands(dim: WindowDim, partitioning: AutoPartitioning) -> tuple[int, WindowDim]:
    """Returns the number of bands, and the geometry of one, which holds complete periods."""
    output_periods = ceil_div(dim.out, dim.period)
    input_periods = ceil_div(dim.size, dim.inputs_per_period)
    periods = max(output_periods, input_periods)
    divides_evenly = periods % partitioning.devices == 0
    count = partitioning.devices if divides_evenly else partitioning.axis_size_lcm

    is_pointwise = dim.window == dim.input_dilation == 1
    # Bands compute an output for every input, and copy their neighbours' rows.
    is_wasteful = (
        2 * output_periods < input_periods or dim.span - dim.stride >= dim.size * dim.input_dilation
    )
    if count == 1 or periods < count or output_periods == 1 or is_pointwise or is_wasteful:
        return 1, replace(dim, out=output_periods * dim.num_phases)
    per_band = ceil_div(periods, count)
    return count, replace(dim, size=per_band * dim.inputs_per_period, out=per_band * dim.period)


def _split_into_bands(
    x: jax.Array, dim: int, count: int, height: int, fill: ArrayLike
) -> jax.Array:
    """Reshapes ``dim`` to ``[count, height]``, padding or cropping its end to fit."""
    x = pad_or_crop(x, dim, range(count * height), fill)
    return x.reshape(*x.shape[:dim], count, height, *x.shape[dim + 1 :])


def _add_halos(x: jax.Array, dim: int, rows: range, fill: ArrayLike) -> jax.Array:
    """Gives each band along ``dim`` these ``rows``, which count from its own first row.

    A halo can span several bands. Rows that are ``hop`` bands away move one band at a time.
    """
    count, height = x.shape[dim : dim + 2]
    shifted = {0: x}  # by hop, the arrays in which complete bands have moved

    def shift(x: jax.Array, direction: int) -> jax.Array:
        # The barrier keeps XLA from merging two hops into one that moves both bands.
        bands = range(direction, direction + count)
        return pad_or_crop(lax.optimization_barrier(x), dim, bands, fill)

    def fetch(hop: int, start: int, stop: int) -> jax.Array:
        """Returns rows ``start:stop`` of the band that is ``hop`` bands away."""
        if hop in shifted:
            return lax.slice_in_dim(shifted[hop], start, stop, axis=dim + 1)
        direction = 1 if hop > 0 else -1
        for nearer in range(direction, hop, direction):
            if nearer not in shifted:
                shifted[nearer] = shift(shifted[nearer - direction], direction)
        piece = shift(fetch(hop - direction, start, stop), direction)
        if stop - start == height:
            shifted[hop] = piece
        return piece

    pieces = [
        fetch(hop, max(rows.start - hop * height, 0), min(rows.stop - hop * height, height))
        for hop in range(rows.start // height, ceil_div(rows.stop, height))
    ]
    return lax.concatenate(pieces, dim + 1)

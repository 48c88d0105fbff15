"""Computes the pools' derivatives with the window ops that JAX's own rules use.

``selection`` is empty for a sum. For a maximum or minimum it is the argmax and the pool's input.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flax_xla_ops._core.dtypes import extreme_identity, upcast
from flax_xla_ops._core.windows import WindowDims, spatial_dims, tap_count
from flax_xla_ops._lowering.partitioning import UNPARTITIONED, AutoPartitioning
from flax_xla_ops._lowering.portable import pool

# With more taps than this, the portable implementations loop.
_MAX_UNROLLED_TAPS = 49


def gather(
    x: jax.Array,
    *selection: jax.Array,
    window_dims: WindowDims,
    partitioning: AutoPartitioning,
    largest: bool = True,
) -> jax.Array:
    """Returns the sum of each window or, given ``selection``, its value at the selected tap.

    As in stock's forward mode, XLA may select any of equal values.
    """
    if not selection:
        return pool.sum_with_lax(x, window_dims=window_dims)
    argmax, pool_input = selection
    if partitioning != UNPARTITIONED:  # XLA can abort while partitioning lax's op
        if tap_count(window_dims) <= _MAX_UNROLLED_TAPS:
            return pool.gather(x, argmax, window_dims=window_dims, partitioning=partitioning)
        return _gather_by_index(x, pool_input, window_dims, largest)
    extreme = partial(pool.extreme_with_lax, window_dims=window_dims, largest=largest)
    # lax differentiates only a reduction that starts from infinity, which 8-bit floats may lack.
    operands = [upcast(a) if a.dtype.itemsize == 1 else a for a in (pool_input, x)]
    return jax.jvp(extreme, operands[:1], operands[1:])[1].astype(x.dtype)


def scatter(
    g: jax.Array,
    *selection: jax.Array,
    window_dims: WindowDims,
    partitioning: AutoPartitioning,
    largest: bool = True,
) -> jax.Array:
    """Computes the transpose of ``gather``, summing overlapping windows in at least float32."""
    # Some 8-bit floats also lack the infinity that lax pads with.
    needs_float32 = g.dtype.itemsize == 1 or any(w.span > w.stride for w in window_dims)
    terms = upcast(g) if needs_float32 else g
    if not selection:
        return _scatter_sum(terms, window_dims).astype(g.dtype)
    argmax, pool_input = selection
    x = pool_input.astype(terms.dtype)
    # select_and_scatter has no dilation, and XLA partitions it wrongly at the edges of shards.
    if partitioning == UNPARTITIONED and all(w.span == w.window for w in window_dims):
        return _select_and_scatter(terms, x, window_dims, largest).astype(g.dtype)
    if partitioning != UNPARTITIONED and tap_count(window_dims) <= _MAX_UNROLLED_TAPS:
        return pool.scatter(g, argmax, window_dims=window_dims, partitioning=partitioning)
    select = partial(_gather_by_index, x=x, window_dims=window_dims, largest=largest)
    return jax.linear_transpose(select, x)(terms)[0].astype(g.dtype)


def _scatter_sum(g: jax.Array, window_dims: WindowDims) -> jax.Array:
    """Spaces ``g`` out with zeros and sums its windows, as lax's transpose rule does."""
    transposed = [w.transposed() for w in window_dims]
    padded = _pad(g, 0, [(w.low, w.high, w.input_dilation - 1) for w in transposed])
    unpadded_dims = tuple(
        replace(w, size=padded.shape[dim], input_dilation=1, low=0)
        for dim, w in zip(spatial_dims(g, window_dims), transposed, strict=True)
    )
    return pool.sum_with_lax(padded, window_dims=unpadded_dims)


def _select_and_scatter(
    g: jax.Array, x: jax.Array, window_dims: WindowDims, largest: bool
) -> jax.Array:
    """Applies lax's own gradient, which takes no negative padding, so that is cropped first."""
    crops = [(min(w.low, 0), min(pool.lax_padding(w)[1], 0), 0) for w in window_dims]
    cropped_dims = tuple(
        replace(w, size=w.size + low + high, low=w.low - low)
        for w, (low, high, _) in zip(window_dims, crops, strict=True)
    )
    extreme = partial(pool.extreme_with_lax, window_dims=cropped_dims, largest=largest)
    (total,) = jax.vjp(extreme, _pad(x, 0, crops))[1](g)
    return _pad(total, 0, [(-low, -high, 0) for low, high, _ in crops])


def _gather_by_index(
    values: jax.Array, x: jax.Array, window_dims: WindowDims, largest: bool
) -> jax.Array:
    """Reads ``values`` at each window's extreme in ``x``. XLA may gather a sharded dimension."""
    dims, padding = spatial_dims(x, window_dims), [(w.low, w.high, 0) for w in window_dims]
    padded = _pad(x, extreme_identity(x.dtype, largest), padding)
    indices = _find_indices(padded, window_dims, largest)
    flat = [lax.collapse(a, dims.start, dims.stop) for a in (_pad(values, 0, padding), indices)]
    selected = jnp.take_along_axis(flat[0], flat[1], dims.start, mode="promise_in_bounds")
    return selected.reshape(indices.shape)


def _find_indices(padded: jax.Array, window_dims: WindowDims, largest: bool) -> jax.Array:
    """Returns the flat spatial index that ``pool.find_argmax`` selects in each window.

    Each step merges two windows into one up to twice as long, so a large window needs no loop.
    """
    dims = spatial_dims(padded, window_dims)
    flat_shape = lax.collapse(padded, dims.start, dims.stop).shape
    indices = lax.broadcasted_iota("int32", flat_shape, dims.start).reshape(padded.shape)
    best, has_nan = padded, jnp.isnan(padded)
    for dim, w in zip(reversed(dims), reversed(window_dims), strict=True):
        taps = 1
        while taps < w.window:
            new_taps = min(taps, w.window - taps)
            shift, taps = new_taps * w.dilation, taps + new_taps
            first, second = (
                [lax.slice_in_dim(a, start, stop, axis=dim) for a in (best, indices, has_nan)]
                for start, stop in ((0, -shift), (shift, None))
            )
            # As in lax, a NaN restarts the search.
            stays = (lax.ge if largest else lax.le)(first[0], second[0]) & ~second[2]
            best, indices = (lax.select(stays, first[i], second[i]) for i in (0, 1))
            has_nan = first[2] | second[2]
        best, indices, has_nan = (
            lax.slice_in_dim(a, 0, None, w.stride, dim) for a in (best, indices, has_nan)
        )
    return indices


def _pad(x: jax.Array, fill: Any, spatial_config: list[tuple[int, int, int]]) -> jax.Array:
    if not np.any(spatial_config):
        return x
    batch_config = [(0, 0, 0)] * (x.ndim - 1 - len(spatial_config))
    return lax.pad(x, np.array(fill, x.dtype), [*batch_config, *spatial_config, (0, 0, 0)])

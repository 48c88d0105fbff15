"""Computes the pooling primitives as fused loops over the window's taps."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flax_xla_ops._core.dtypes import extreme_identity, upcast
from flax_xla_ops._core.shapes import Index, is_static
from flax_xla_ops._core.windows import WindowDim, WindowDims, tap_count
from flax_xla_ops._lowering.partitioning import UNPARTITIONED, AutoPartitioning
from flax_xla_ops._lowering.portable.fusion import materialize
from flax_xla_ops._lowering.portable.unrolling import unrolled_fori_loop
from flax_xla_ops._lowering.portable.windows.halo_tiling import HaloTiling
from flax_xla_ops._lowering.portable.windows.phases import sum_over_taps
from flax_xla_ops._lowering.portable.windows.taps import read_tap


def tap_dtype(window_dims: WindowDims) -> np.dtype:
    """Returns the smallest dtype that numbers the taps: one byte for a window of up to 256."""
    return np.min_scalar_type(tap_count(window_dims) - 1)


def reduce_extreme(
    x: jax.Array, *, window_dims: WindowDims, largest: bool, partitioning: AutoPartitioning
) -> jax.Array:
    """Returns the largest or smallest value of each window, or NaN if it holds one."""
    if _is_fast_in_xla(window_dims) and partitioning == UNPARTITIONED:
        return extreme_with_lax(x, window_dims=window_dims, largest=largest)
    tiling = HaloTiling.plan(window_dims, partitioning)
    x = _materialize_if_padded(tiling.tile_input(x, extreme_identity(x.dtype, largest)), x)
    better = lax.max if largest else lax.min

    def step(index: Index, best: jax.Array) -> jax.Array:
        return better(best, read_tap(x, index, tiling.window_dims))

    return tiling.untile_output(
        unrolled_fori_loop(step, read_tap(x, 0, tiling.window_dims), tap_count(window_dims))
    )


def find_argmax(
    x: jax.Array,
    *,
    window_dims: WindowDims,
    largest: bool,
    nan_wins: bool,
    partitioning: AutoPartitioning,
) -> jax.Array:
    """Returns the tap that each window's gradient goes to.

    As in lax, the best so far is kept while it compares at least as good as the next tap. So
    the first of equal values is selected, and a NaN restarts the search unless ``nan_wins``.
    """
    tiling = HaloTiling.plan(window_dims, partitioning)
    x = _materialize_if_padded(tiling.tile_input(x, extreme_identity(x.dtype, largest)), x)
    is_as_good = lax.ge if largest else lax.le

    def step(index: Index, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        best, number = carry
        value = read_tap(x, index, tiling.window_dims)
        stays = is_as_good(best, value)
        if nan_wins:
            stays |= jnp.isnan(best)
        return lax.select(stays, best, value), lax.select(
            stays, number, lax.full_like(number, index)
        )

    first = read_tap(x, 0, tiling.window_dims)
    _, number = unrolled_fori_loop(
        step, (first, jnp.zeros(first.shape, "int32")), tap_count(window_dims)
    )
    return tiling.untile_output(materialize(number.astype(tap_dtype(window_dims))))


def gather(
    x: jax.Array, *argmax: jax.Array, window_dims: WindowDims, partitioning: AutoPartitioning
) -> jax.Array:
    """Returns the sum of each window or, given ``argmax``, its value at that tap."""
    if not argmax and _is_fast_in_xla(window_dims):
        return sum_with_lax(x, window_dims=window_dims)
    tiling = HaloTiling.plan(window_dims, partitioning)
    upcast_x = upcast(x)
    tiled_argmax = [tiling.tile_output(numbers) for numbers in argmax]

    def term(number: jax.Array, value: jax.Array) -> jax.Array:
        return _mask_unselected(number, value, *tiled_argmax)

    tiled = _materialize_if_padded(tiling.tile_input(upcast_x), upcast_x)
    return tiling.untile_output(
        sum_over_taps(term, _number_taps(window_dims), [tiled], tiling.window_dims)
    ).astype(x.dtype)


def scatter(
    g: jax.Array, *argmax: jax.Array, window_dims: WindowDims, partitioning: AutoPartitioning
) -> jax.Array:
    """Computes the transpose of ``gather``, as a sum over the windows that hold each input."""
    tiling = HaloTiling.plan(tuple(w.transposed() for w in window_dims), partitioning)
    tiled = [materialize(tiling.tile_input(x)) for x in (upcast(g), *argmax)]
    numbers = jnp.flip(_number_taps(window_dims))
    return tiling.untile_output(
        sum_over_taps(_mask_unselected, numbers, tiled, tiling.window_dims)
    ).astype(g.dtype)


def extreme_with_lax(
    x: jax.Array,
    *,
    window_dims: WindowDims,
    largest: bool,
    partitioning: AutoPartitioning = UNPARTITIONED,
) -> jax.Array:
    """Computes ``reduce_extreme`` with ``lax.reduce_window``."""
    start, better = extreme_identity(x.dtype, largest), lax.max if largest else lax.min
    return lax.reduce_window(x, start, better, **lax_window(x.ndim, window_dims))


def sum_with_lax(x: jax.Array, *, window_dims: WindowDims) -> jax.Array:
    """Returns the sum of each window, with ``lax.reduce_window``."""
    return lax.reduce_window(x, np.zeros((), x.dtype), lax.add, **lax_window(x.ndim, window_dims))


def lax_window(ndim: int, window_dims: WindowDims) -> dict[str, Any]:
    """Returns the geometry as ``lax.reduce_window``'s keyword arguments."""

    def per_dim(values: list[Any], otherwise: Any) -> list[Any]:
        return [*[otherwise] * (ndim - 1 - len(window_dims)), *values, otherwise]

    return {
        "window_dimensions": per_dim([w.window for w in window_dims], 1),
        "window_strides": per_dim([w.stride for w in window_dims], 1),
        "padding": per_dim(list(map(lax_padding, window_dims)), (0, 0)),
        "window_dilation": per_dim([w.dilation for w in window_dims], 1),
    }


def lax_padding(dim: WindowDim) -> tuple[int, int]:
    """Returns ``(low, high)`` padding, without cropping inputs too few for another window."""
    if is_static(dim.high) and -dim.stride < dim.high < 0:
        return dim.low, 0
    return dim.low, dim.high


def _is_fast_in_xla(window_dims: WindowDims) -> bool:
    """Returns whether the windows are large and tile the input, where XLA's reduction is faster."""
    return tap_count(window_dims) > 16 and all(w.stride == w.window == w.span for w in window_dims)


def _mask_unselected(number: jax.Array, value: jax.Array, *argmax: jax.Array) -> jax.Array:
    """Zeroes ``value`` where tap ``number`` is not the one in ``argmax``, if that is given."""
    for selected in argmax:
        value = lax.select(lax.eq(selected, number), value, lax.full_like(value, 0))
    return value


def _number_taps(window_dims: WindowDims) -> jax.Array:
    """Returns each tap's row-major number, as a ``[*window, 1]`` kernel."""
    numbers = np.arange(tap_count(window_dims)).astype(tap_dtype(window_dims))
    return jnp.asarray(numbers.reshape(*(w.window for w in window_dims), 1))


def _materialize_if_padded(tiled: jax.Array, x: jax.Array) -> jax.Array:
    """Stores a padded input, since padding fused into the loop over taps stops it vectorising."""
    return tiled if tiled is x else materialize(tiled)

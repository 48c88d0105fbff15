"""What the pooling primitives compute, as fused loops over the window's taps."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flax_xla_ops._core.dtypes import extreme_identity, upcast
from flax_xla_ops._core.windows import WindowDims, tap_count
from flax_xla_ops._lowering.partitioning import UNPARTITIONED, AutoPartitioning
from flax_xla_ops._lowering.portable.fusion import materialize
from flax_xla_ops._lowering.portable.unrolling import unrolled_fori_loop
from flax_xla_ops._lowering.portable.windows.halo_tiling import HaloTiling
from flax_xla_ops._lowering.portable.windows.phases import sum_over_taps
from flax_xla_ops._lowering.portable.windows.taps import tap


def tap_dtype(window_dims: WindowDims) -> np.dtype:
    """The narrowest type that numbers the taps: one byte for a window of up to 256."""
    return np.min_scalar_type(tap_count(window_dims) - 1)


def extreme(
    x: jax.Array, *, window_dims: WindowDims, largest: bool, partitioning: AutoPartitioning
) -> jax.Array:
    """The largest or smallest value of each window; NaN if it holds one."""
    if _suits_xla(window_dims) and partitioning == UNPARTITIONED:
        return extreme_by_lax(x, window_dims=window_dims, largest=largest)
    tiling = HaloTiling.of(window_dims, partitioning)
    x = _stored(tiling.inputs(x, extreme_identity(x.dtype, largest)), x)
    better = lax.max if largest else lax.min

    def step(index: Any, best: jax.Array) -> jax.Array:
        return better(best, tap(x, index, tiling.window_dims))

    return tiling.restore(
        unrolled_fori_loop(step, tap(x, 0, tiling.window_dims), tap_count(window_dims))
    )


def winner(
    x: jax.Array,
    *,
    window_dims: WindowDims,
    largest: bool,
    nan_wins: bool,
    partitioning: AutoPartitioning,
) -> jax.Array:
    """The tap that each window's gradient goes to.

    As in lax, the leader stays while it compares at least as good as the next tap. So
    the first of equal values wins, and a NaN restarts the contest unless ``nan_wins``.
    """
    tiling = HaloTiling.of(window_dims, partitioning)
    x = _stored(tiling.inputs(x, extreme_identity(x.dtype, largest)), x)
    holds = lax.ge if largest else lax.le

    def step(index: Any, leader: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        best, number = leader
        value = tap(x, index, tiling.window_dims)
        stays = holds(best, value)
        if nan_wins:
            stays |= jnp.isnan(best)
        return lax.select(stays, best, value), lax.select(
            stays, number, lax.full_like(number, index)
        )

    first = tap(x, 0, tiling.window_dims)
    _, number = unrolled_fori_loop(
        step, (first, jnp.zeros(first.shape, "int32")), tap_count(window_dims)
    )
    return tiling.restore(materialize(number.astype(tap_dtype(window_dims))))


def collect(
    x: jax.Array, *winners: jax.Array, window_dims: WindowDims, partitioning: AutoPartitioning
) -> jax.Array:
    """The sum of each window, or only its value at the winning tap."""
    if not winners and _suits_xla(window_dims):
        return collect_by_lax(x, window_dims=window_dims)
    tiling = HaloTiling.of(window_dims, partitioning)
    wide = upcast(x)
    chosen = [tiling.outputs(numbers) for numbers in winners]

    def term(number: jax.Array, value: jax.Array) -> jax.Array:
        return _if_won(number, value, *chosen)

    tiled = _stored(tiling.inputs(wide), wide)
    return tiling.restore(
        sum_over_taps(term, _numbers(window_dims), [tiled], tiling.window_dims)
    ).astype(x.dtype)


def spread(
    g: jax.Array, *winners: jax.Array, window_dims: WindowDims, partitioning: AutoPartitioning
) -> jax.Array:
    """The transpose of ``collect``. Each input looks at the windows that hold it."""
    tiling = HaloTiling.of(
        tuple(window_dim.transposed() for window_dim in window_dims), partitioning
    )
    tiled = [materialize(tiling.inputs(x)) for x in (upcast(g), *winners)]
    numbers = jnp.flip(_numbers(window_dims))
    return tiling.restore(sum_over_taps(_if_won, numbers, tiled, tiling.window_dims)).astype(
        g.dtype
    )


def extreme_by_lax(
    x: jax.Array,
    *,
    window_dims: WindowDims,
    largest: bool,
    partitioning: AutoPartitioning = UNPARTITIONED,
) -> jax.Array:
    return _reduce_window(
        x, extreme_identity(x.dtype, largest), lax.max if largest else lax.min, window_dims
    )


def collect_by_lax(
    x: jax.Array,
    *winners: jax.Array,
    window_dims: WindowDims,
    partitioning: AutoPartitioning = UNPARTITIONED,
) -> jax.Array:
    if winners:
        return collect(x, *winners, window_dims=window_dims, partitioning=partitioning)
    return _reduce_window(x, np.zeros((), x.dtype), lax.add, window_dims)


def _reduce_window(
    x: jax.Array, start: np.ndarray, reducer: Any, window_dims: WindowDims
) -> jax.Array:
    def each(values: list[Any], otherwise: Any) -> list[Any]:
        return [*[otherwise] * (x.ndim - 1 - len(window_dims)), *values, otherwise]

    return lax.reduce_window(
        x,
        start,
        reducer,
        each([window_dim.window for window_dim in window_dims], 1),
        each([window_dim.stride for window_dim in window_dims], 1),
        each([(window_dim.low, window_dim.high) for window_dim in window_dims], (0, 0)),
        window_dilation=each([window_dim.dilation for window_dim in window_dims], 1),
    )


def _suits_xla(window_dims: WindowDims) -> bool:
    """XLA has a fast reduction for windows that tile the input; it wins on large ones."""
    return tap_count(window_dims) > 16 and all(a.stride == a.window == a.span for a in window_dims)


def _if_won(number: jax.Array, value: jax.Array, *winners: jax.Array) -> jax.Array:
    for won in winners:
        value = lax.select(lax.eq(won, number), value, lax.full_like(value, 0))
    return value


def _numbers(window_dims: WindowDims) -> jax.Array:
    numbers = np.arange(tap_count(window_dims)).astype(tap_dtype(window_dims))
    return jnp.asarray(numbers.reshape(*(window_dim.window for window_dim in window_dims), 1))


def _stored(tiled: jax.Array, x: jax.Array) -> jax.Array:
    """Padding fused into the loop over taps would keep it from vectorising."""
    return tiled if tiled is x else materialize(tiled)

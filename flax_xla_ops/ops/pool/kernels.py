"""What the pooling primitives compute, as fused loops over the window's taps."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flax_xla_ops._core.dtypes import widened
from flax_xla_ops._core.fusion import materialize
from flax_xla_ops._core.mesh import WHOLE, Split
from flax_xla_ops._core.unrolling import fold
from flax_xla_ops.ops.windows.axis import Axes, tap_count
from flax_xla_ops.ops.windows.frame import Frame
from flax_xla_ops.ops.windows.phases import sum_over_taps
from flax_xla_ops.ops.windows.taps import tap


def identity(dtype: np.dtype, largest: bool) -> np.ndarray:
    """The value that never wins, used as padding."""
    if jnp.issubdtype(dtype, jnp.floating):
        low, high = np.array([-np.inf, np.inf]).astype(dtype)
        if np.isnan(low):  # some 8-bit floats have no infinity
            low, high = jnp.finfo(dtype).min, jnp.finfo(dtype).max
    elif jnp.issubdtype(dtype, jnp.integer):
        low, high = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    else:
        low, high = False, True
    return np.array(low if largest else high, dtype)


def tap_dtype(axes: Axes) -> np.dtype:
    """The narrowest type that numbers the taps: one byte for a window of up to 256."""
    return np.min_scalar_type(tap_count(axes) - 1)


def extreme(x: jax.Array, *, axes: Axes, largest: bool, split: Split) -> jax.Array:
    """The largest or smallest value of each window; NaN if it holds one."""
    if _suits_xla(axes) and split == WHOLE:
        return extreme_by_lax(x, axes=axes, largest=largest)
    frame = Frame.of(axes, split)
    x = _stored(frame.inputs(x, identity(x.dtype, largest)), x)
    better = lax.max if largest else lax.min

    def step(index: Any, best: jax.Array) -> jax.Array:
        return better(best, tap(x, index, frame.axes))

    return frame.restore(fold(step, tap(x, 0, frame.axes), tap_count(axes)))


def winner(x: jax.Array, *, axes: Axes, largest: bool, nan_wins: bool, split: Split) -> jax.Array:
    """The tap that each window's gradient goes to.

    As in lax, the leader stays while it compares at least as good as the next tap. So
    the first of equal values wins, and a NaN restarts the contest unless ``nan_wins``.
    """
    frame = Frame.of(axes, split)
    x = _stored(frame.inputs(x, identity(x.dtype, largest)), x)
    holds = lax.ge if largest else lax.le

    def step(index: Any, leader: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        best, number = leader
        value = tap(x, index, frame.axes)
        stays = holds(best, value)
        if nan_wins:
            stays |= jnp.isnan(best)
        return lax.select(stays, best, value), lax.select(
            stays, number, lax.full_like(number, index)
        )

    first = tap(x, 0, frame.axes)
    _, number = fold(step, (first, jnp.zeros(first.shape, "int32")), tap_count(axes))
    return frame.restore(materialize(number.astype(tap_dtype(axes))))


def collect(x: jax.Array, *winners: jax.Array, axes: Axes, split: Split) -> jax.Array:
    """The sum of each window, or only its value at the winning tap."""
    if not winners and _suits_xla(axes):
        return collect_by_lax(x, axes=axes)
    frame = Frame.of(axes, split)
    wide = widened(x)
    chosen = [frame.outputs(numbers) for numbers in winners]

    def term(number: jax.Array, value: jax.Array) -> jax.Array:
        return _if_won(number, value, *chosen)

    framed = _stored(frame.inputs(wide), wide)
    return frame.restore(sum_over_taps(term, _numbers(axes), [framed], frame.axes)).astype(x.dtype)


def spread(g: jax.Array, *winners: jax.Array, axes: Axes, split: Split) -> jax.Array:
    """The transpose of ``collect``. Each input looks at the windows that hold it."""
    frame = Frame.of(tuple(axis.transposed() for axis in axes), split)
    framed = [materialize(frame.inputs(x)) for x in (widened(g), *winners)]
    numbers = jnp.flip(_numbers(axes))
    return frame.restore(sum_over_taps(_if_won, numbers, framed, frame.axes)).astype(g.dtype)


def extreme_by_lax(x: jax.Array, *, axes: Axes, largest: bool, split: Split = WHOLE) -> jax.Array:
    return _reduce_window(x, identity(x.dtype, largest), lax.max if largest else lax.min, axes)


def collect_by_lax(
    x: jax.Array, *winners: jax.Array, axes: Axes, split: Split = WHOLE
) -> jax.Array:
    if winners:
        return collect(x, *winners, axes=axes, split=split)
    return _reduce_window(x, np.zeros((), x.dtype), lax.add, axes)


def _reduce_window(x: jax.Array, start: np.ndarray, reducer: Any, axes: Axes) -> jax.Array:
    def each(values: list[Any], otherwise: Any) -> list[Any]:
        return [*[otherwise] * (x.ndim - 1 - len(axes)), *values, otherwise]

    return lax.reduce_window(
        x,
        start,
        reducer,
        each([axis.window for axis in axes], 1),
        each([axis.stride for axis in axes], 1),
        each([(axis.low, axis.high) for axis in axes], (0, 0)),
        window_dilation=each([axis.dilation for axis in axes], 1),
    )


def _suits_xla(axes: Axes) -> bool:
    """XLA has a fast reduction for windows that tile the input; it wins on large ones."""
    return tap_count(axes) > 16 and all(a.stride == a.window == a.span for a in axes)


def _if_won(number: jax.Array, value: jax.Array, *winners: jax.Array) -> jax.Array:
    for won in winners:
        value = lax.select(lax.eq(won, number), value, lax.full_like(value, 0))
    return value


def _numbers(axes: Axes) -> jax.Array:
    numbers = np.arange(tap_count(axes)).astype(tap_dtype(axes))
    return jnp.asarray(numbers.reshape(*(axis.window for axis in axes), 1))


def _stored(framed: jax.Array, x: jax.Array) -> jax.Array:
    """Padding fused into the loop over taps would keep it from vectorising."""
    return framed if framed is x else materialize(framed)

"""``max_pool``, ``min_pool`` and ``avg_pool``."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from flax_xla_ops._core.arguments import Padding, Steps, frozen, padding_pairs, per_axis
from flax_xla_ops.ops.pool import kernels
from flax_xla_ops.ops.pool.primitives import collect_p, extreme_p, winning_taps
from flax_xla_ops.ops.windows.axis import (
    PADDINGS,
    Axes,
    Axis,
    check_window_fits,
    dilated,
    is_static,
    resolve_padding,
    tap_count,
)
from flax_xla_ops.ops.windows.taps import spatial_dims, tap_offsets


def max_pool(
    inputs: ArrayLike,
    window_shape: Sequence[int],
    strides: Steps = None,
    padding: Padding = "VALID",
    *,
    window_dilation: Steps = None,
    return_indices: bool = False,
) -> Any:
    """The largest value in each window.

    As in Flax, a NaN in a window is its result, and the gradient goes to the first of
    equal values. The backward pass keeps one byte for each output, not the input.

    Args:
        inputs: ``[*batch, *spatial, features]``, of any real or boolean dtype.
        window_shape: The window's size along each spatial dimension.
        strides: The step between windows. The default is 1.
        padding: ``"VALID"``, ``"SAME"``, ``"SAME_LOWER"``, an integer, or for each spatial
            dimension an integer or ``(low, high)``. Padding never wins.
        window_dilation: The spacing of the window's elements.
        return_indices: Also return where each result lies, as an int32 index into the
            flattened spatial dimensions.

    Returns:
        ``[*batch, *out, features]``, or that and the indices.

    Raises:
        ValueError: If the window is larger than the padded input.

    Examples:
        >>> x = jnp.array([1.0, 3.0, 4.0, 2.0]).reshape(1, 4, 1)
        >>> y, indices = ops.max_pool(x, (2,), (2,), return_indices=True)
        >>> print(y.ravel(), indices.ravel())
        [3. 4.] [1 2]
    """
    window = frozen((window_shape, strides, padding, window_dilation))
    return _extreme_pool(inputs, window, True, return_indices)


def min_pool(
    inputs: ArrayLike,
    window_shape: Sequence[int],
    strides: Steps = None,
    padding: Padding = "VALID",
    *,
    window_dilation: Steps = None,
    return_indices: bool = False,
) -> Any:
    """The smallest value in each window. Everything else is as in ``max_pool``."""
    window = frozen((window_shape, strides, padding, window_dilation))
    return _extreme_pool(inputs, window, False, return_indices)


def avg_pool(
    inputs: ArrayLike,
    window_shape: Sequence[int],
    strides: Steps = None,
    padding: Padding = "VALID",
    count_include_pad: bool = True,
    *,
    window_dilation: Steps = None,
) -> jax.Array:
    """The mean of each window, summed in float32 or wider.

    Args:
        inputs: ``[*batch, *spatial, features]``. Integers give floats.
        window_shape: As in ``max_pool``.
        strides: As in ``max_pool``.
        padding: As in ``max_pool``. It counts as zeros.
        count_include_pad: Divide by the window's size, rather than by how many inputs it
            holds. If false, narrow floats give float32, as in Flax.
        window_dilation: As in ``max_pool``.

    Examples:
        >>> x = jnp.ones((1, 32, 32, 1), jnp.bfloat16)
        >>> print(ops.avg_pool(x, (32, 32)).item())
        1.0
    """
    window = frozen((window_shape, strides, padding, window_dilation))
    return _avg_pool(inputs, window, count_include_pad)


@partial(jax.jit, static_argnums=(1, 2, 3))
def _extreme_pool(x: jax.Array, window: Any, largest: bool, return_indices: bool) -> Any:
    if jnp.iscomplexobj(x):
        raise TypeError(f"inputs has dtype {x.dtype}, which has no order. Pool jnp.abs(inputs).")
    axes = _axes(x, *window)
    y = window_extremes(x, axes, largest)
    if not return_indices:
        return y
    return y, _flat_indices(winning_taps(x, axes, largest, nan_wins=True), axes)


@partial(jax.jit, static_argnums=(1, 2))
def _avg_pool(x: jax.Array, window: Any, count_include_pad: bool) -> jax.Array:
    axes = _axes(x, *window)
    inexact = x.dtype if jnp.issubdtype(x.dtype, jnp.inexact) else jnp.result_type(float)
    wide = inexact if inexact.itemsize >= 4 else jnp.dtype("float32")
    total = window_sums(x.astype(wide), axes)
    if count_include_pad:
        return (total / tap_count(axes)).astype(inexact)
    # A window's count is the product of its counts along each axis.
    counts = jnp.ones((1,) * x.ndim, wide)
    for dim, axis in zip(spatial_dims(x, axes), axes, strict=True):
        along = kernels.collect_by_lax(jnp.ones((axis.size, 1), wide), axes=(axis,))
        counts *= along.reshape([axis.out if d == dim else 1 for d in range(x.ndim)])
    return total / counts


def _axes(x: jax.Array, window_shape: Any, strides: Any, padding: Any, dilation: Any) -> Axes:
    if not isinstance(window_shape, tuple) or len(window_shape) >= x.ndim:
        raise ValueError(
            f"window_shape is {window_shape!r}, but inputs has shape {x.shape}. Pass a tuple "
            "with one size for each spatial dimension of [*batch, *spatial, features]."
        )
    rank = len(window_shape)
    sizes = x.shape[-1 - rank : -1]
    window = per_axis("window_shape", window_shape, rank)
    strides = per_axis("strides", strides or None, rank)
    dilation = per_axis("window_dilation", dilation, rank)
    spans = list(map(dilated, window, dilation))
    pairs = resolve_padding(padding_pairs(padding, rank, PADDINGS), sizes, spans, strides)
    check_window_fits(f"window_shape {window}", sizes, spans, pairs)
    return pooling_axes(map(Axis.padded, sizes, window, pairs, strides, dilation))


def pooling_axes(axes: Iterable[Axis]) -> Axes:
    """A lone window has no stride. Calling it a tile makes its gradient one broadcast."""
    return tuple(replace(axis, stride=axis.span) if axis.out == 1 else axis for axis in axes)


def window_extremes(x: jax.Array, axes: Axes, largest: bool) -> jax.Array:
    run = extreme_p.bind if _is_tunable(x, axes) else kernels.extreme_by_lax
    return run(x, axes=axes, largest=largest)


def window_sums(x: jax.Array, axes: Axes) -> jax.Array:
    if all(a.out == 1 and a.low == 0 and a.window == a.span == a.size for a in axes):
        return x.sum(spatial_dims(x, axes), x.dtype, keepdims=True)
    run = collect_p.bind if _is_tunable(x, axes) else kernels.collect_by_lax
    return run(x, axes=axes)


def _is_tunable(x: jax.Array, axes: Axes) -> bool:
    return is_static(*(axis.size for axis in axes)) and 0 not in x.shape


def _flat_indices(winners: jax.Array, axes: Axes) -> jax.Array:
    offsets = tap_offsets(winners.astype("int32"), axes)
    flat = jnp.zeros_like(winners, "int32")
    for dim, axis, offset in zip(spatial_dims(winners, axes), axes, offsets, strict=True):
        shape = [axis.out if d == dim else 1 for d in range(winners.ndim)]
        start = lax.broadcasted_iota("int32", shape, dim) * axis.stride - axis.low
        # Padding wins only a tie with every input, so the nearest input is as good.
        first, last = -(start // axis.dilation), (axis.size - 1 - start) // axis.dilation
        flat = flat * axis.size + start + jnp.clip(offset, first, last) * axis.dilation
    return flat

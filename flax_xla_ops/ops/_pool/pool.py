"""``max_pool``, ``min_pool`` and ``avg_pool``."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from flax_xla_ops._core import compat
from flax_xla_ops._core.arguments import Padding, PerDim, parse_padding, parse_per_dim, to_hashable
from flax_xla_ops._core.shapes import is_static
from flax_xla_ops._core.types import PyTree
from flax_xla_ops._core.windows import (
    PADDINGS,
    WindowDim,
    WindowDims,
    check_window_fits,
    dilated_size,
    resolve_padding,
    spatial_dims,
    tap_count,
    tap_offsets,
)
from flax_xla_ops._lowering.portable import pool
from flax_xla_ops.ops._pool.primitives import extreme_p, gather_p, window_argmax


def max_pool(
    inputs: ArrayLike,
    window_shape: Sequence[int],
    strides: PerDim = None,
    padding: Padding = "VALID",
    *,
    window_dilation: PerDim = None,
    return_indices: bool = False,
) -> PyTree:
    """Returns the largest value in each window.

    As in Flax, a NaN in a window is its result, and the gradient goes to the first of
    equal values. Under ``jit`` on a CPU, the backward pass saves one byte for each output,
    not the input.

    Args:
        inputs: ``[*batch, *spatial, features]``, of any real or boolean dtype.
        window_shape: The window's size along each spatial dimension.
        strides: The step between windows. The default is 1.
        padding: ``"VALID"``, ``"SAME"``, ``"SAME_LOWER"``, an integer, or for each spatial
            dimension an integer or ``(low, high)``. Padding is never selected.
        window_dilation: The spacing of the window's elements.
        return_indices: Also return the position of each result, as an int32 index into the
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
    window = to_hashable((window_shape, strides, padding, window_dilation))
    return _extreme_pool(inputs, window, True, return_indices)


def min_pool(
    inputs: ArrayLike,
    window_shape: Sequence[int],
    strides: PerDim = None,
    padding: Padding = "VALID",
    *,
    window_dilation: PerDim = None,
    return_indices: bool = False,
) -> PyTree:
    """Returns the smallest value in each window.

    NaNs, ties and errors are handled as in ``max_pool``.

    Args:
        inputs: ``[*batch, *spatial, features]``, of any real or boolean dtype.
        window_shape: The window's size along each spatial dimension.
        strides: The step between windows. The default is 1.
        padding: As in ``max_pool``. Padding is never selected.
        window_dilation: The spacing of the window's elements.
        return_indices: Also return the position of each result, as in ``max_pool``.

    Returns:
        ``[*batch, *out, features]``, or that and the indices.

    Examples:
        >>> x = jnp.array([1.0, 3.0, 4.0, 2.0]).reshape(1, 4, 1)
        >>> print(ops.min_pool(x, (2,), (2,)).ravel())
        [1. 2.]
    """
    window = to_hashable((window_shape, strides, padding, window_dilation))
    return _extreme_pool(inputs, window, False, return_indices)


def avg_pool(
    inputs: ArrayLike,
    window_shape: Sequence[int],
    strides: PerDim = None,
    padding: Padding = "VALID",
    count_include_pad: bool = True,
    *,
    window_dilation: PerDim = None,
) -> jax.Array:
    """Returns the mean of each window, summed in at least float32.

    Args:
        inputs: ``[*batch, *spatial, features]``. Integers give floats.
        window_shape: The window's size along each spatial dimension.
        strides: The step between windows. The default is 1.
        padding: As in ``max_pool``. It counts as zeros.
        count_include_pad: Divide by the window's size, rather than by how many inputs it
            holds. If false, low-precision floats give float32, as in Flax.
        window_dilation: The spacing of the window's elements.

    Returns:
        ``[*batch, *out, features]``.

    Examples:
        >>> x = jnp.ones((1, 32, 32, 1), jnp.bfloat16)
        >>> print(ops.avg_pool(x, (32, 32)).item())
        1.0
    """
    window = to_hashable((window_shape, strides, padding, window_dilation))
    return _avg_pool(inputs, window, count_include_pad)


@partial(jax.jit, static_argnums=(1, 2, 3), inline=compat.INLINE_WHILE_TRACING)
def _extreme_pool(
    x: jax.Array,
    window: tuple[PerDim, PerDim, Padding, PerDim],
    largest: bool,
    return_indices: bool,
) -> PyTree:
    if jnp.iscomplexobj(x):
        raise TypeError(f"inputs has dtype {x.dtype}, which has no order. Pool jnp.abs(inputs).")
    window_dims = _parse_window(x, *window)
    y = reduce_window_extreme(x, window_dims, largest)
    if not return_indices:
        return y
    return y, _taps_to_indices(window_argmax(x, window_dims, largest, nan_wins=True), window_dims)


@partial(jax.jit, static_argnums=(1, 2), inline=compat.INLINE_WHILE_TRACING)
def _avg_pool(
    x: jax.Array, window: tuple[PerDim, PerDim, Padding, PerDim], count_include_pad: bool
) -> jax.Array:
    window_dims = _parse_window(x, *window)
    inexact = x.dtype if jnp.issubdtype(x.dtype, jnp.inexact) else jnp.result_type(float)
    sum_dtype = inexact if inexact.itemsize >= 4 else jnp.dtype("float32")
    total = reduce_window_sum(x.astype(sum_dtype), window_dims)
    if count_include_pad:
        return (total / tap_count(window_dims)).astype(inexact)
    # A window's count is the product of its counts along each dimension.
    counts = jnp.ones((1,) * x.ndim, sum_dtype)
    for dim, w in zip(spatial_dims(x, window_dims), window_dims, strict=True):
        along = pool.sum_with_lax(jnp.ones((w.size, 1), sum_dtype), window_dims=(w,))
        counts *= along.reshape([w.out if d == dim else 1 for d in range(x.ndim)])
    return total / counts


def _parse_window(
    x: jax.Array, window_shape: PerDim, strides: PerDim, padding: Padding, dilation: PerDim
) -> WindowDims:
    if not isinstance(window_shape, tuple) or len(window_shape) >= x.ndim:
        raise ValueError(
            f"window_shape is {window_shape!r}, but inputs has shape {x.shape}. Pass a tuple "
            "with one size for each spatial dimension of [*batch, *spatial, features]."
        )
    rank = len(window_shape)
    sizes = x.shape[-1 - rank : -1]
    window = parse_per_dim("window_shape", window_shape, rank)
    strides = parse_per_dim("strides", strides or None, rank)
    dilation = parse_per_dim("window_dilation", dilation, rank)
    spans = list(map(dilated_size, window, dilation))
    pairs = resolve_padding(parse_padding(padding, rank, PADDINGS), sizes, spans, strides)
    check_window_fits(f"window_shape {window}", sizes, spans, pairs)
    return canonicalize_pool_dims(
        map(WindowDim.from_padding, sizes, window, pairs, strides, dilation)
    )


def canonicalize_pool_dims(window_dims: Iterable[WindowDim]) -> WindowDims:
    """Sets the stride of a single window to its span, so that its gradient is one broadcast."""
    return tuple(replace(w, stride=w.span) if w.out == 1 else w for w in window_dims)


def reduce_window_extreme(x: jax.Array, window_dims: WindowDims, largest: bool) -> jax.Array:
    """Returns each window's largest or smallest value, given the geometry."""
    run = extreme_p.bind if _supports_primitives(x, window_dims) else pool.extreme_with_lax
    return run(x, window_dims=window_dims, largest=largest)


def reduce_window_sum(x: jax.Array, window_dims: WindowDims) -> jax.Array:
    """Returns each window's sum, given the geometry."""
    if all(w.out == 1 and w.low == 0 and w.window == w.span == w.size for w in window_dims):
        return x.sum(spatial_dims(x, window_dims), x.dtype, keepdims=True)
    run = gather_p.bind if _supports_primitives(x, window_dims) else pool.sum_with_lax
    return run(x, window_dims=window_dims)


def _supports_primitives(x: jax.Array, window_dims: WindowDims) -> bool:
    return is_static(*(w.size for w in window_dims)) and 0 not in x.shape


def _taps_to_indices(taps: jax.Array, window_dims: WindowDims) -> jax.Array:
    """Converts each window's selected tap to an index into the flattened spatial dimensions."""
    offsets = tap_offsets(taps.astype("int32"), window_dims)
    flat = jnp.zeros_like(taps, "int32")
    for dim, w, offset in zip(spatial_dims(taps, window_dims), window_dims, offsets, strict=True):
        shape = [w.out if d == dim else 1 for d in range(taps.ndim)]
        start = lax.broadcasted_iota("int32", shape, dim) * w.stride - w.low
        # Padding is selected only if it ties with every input, so the nearest input is as good.
        first, last = (
            -(start // w.dilation),
            (w.size - 1 - start) // w.dilation,
        )
        flat = flat * w.size + start + jnp.clip(offset, first, last) * w.dilation
    return flat

"""Picks the kernels for a pool, by the size of its window."""

import math

import jax

from flax_xla_ops._core.windows import WindowDim, WindowDims, tap_count
from flax_xla_ops._lowering.codegen.target import Target
from flax_xla_ops._lowering.kernels.call import find_compute_dtype
from flax_xla_ops._lowering.kernels.pool.unpool import Unpool
from flax_xla_ops._lowering.kernels.pool.windows import Reduction, WindowPool

_MAX_TAPS = 1 << 24
"""Taps are numbered in floats."""
_MIN_CHANNELS = 3
"""The lanes run along the channels, so XLA's loops are faster on fewer."""
_MAX_OVERLAP = 16
"""If more windows than this hold each input, visiting every tap of each is too slow."""


def pool_with_kernel(
    reduction: Reduction,
    x: jax.Array,
    *argmax: jax.Array,
    target: Target,
    window_dims: WindowDims,
    largest: bool = True,
    nan_wins: bool = False,
) -> jax.Array | None:
    """Computes the portable pool of that name, or returns ``None`` if no kernel takes it."""
    batch, channels = x.shape[: -1 - len(window_dims)], x.shape[-1]
    if not (window_dims and find_compute_dtype(x.dtype)):
        return None
    is_empty = 0 in (*x.shape, *(dim.out * dim.size for dim in window_dims))
    if is_empty or channels < _MIN_CHANNELS or tap_count(window_dims) > _MAX_TAPS:
        return None
    x, *choices = (array.reshape(-1, *array.shape[len(batch) :]) for array in (x, *argmax))
    overlaps = math.prod(dim.window / dim.stride for dim in window_dims) > _MAX_OVERLAP
    keeps_digits = reduction == "extreme" or find_compute_dtype(x.dtype) == x.dtype
    if overlaps and keeps_digits and choices and reduction == "scatter":
        (x,) = Unpool(len(x), window_dims, channels, x.dtype)(x, *choices)
    else:
        dims = tuple(d.transposed() if reduction == "scatter" else d for d in window_dims)
        is_separable = overlaps and keeps_digits and not choices and reduction != "argmax"
        for step in _separate(dims) if is_separable else [dims]:
            kernel = WindowPool(reduction, len(x), step, channels, x.dtype, largest, nan_wins)
            (x,) = kernel(x, *choices)
    return x.reshape(*batch, *x.shape[1:])


def _separate(window_dims: WindowDims) -> list[WindowDims]:
    """Returns pools that each slide along one dimension, and together along all."""
    before = [WindowDim(dim.size, 1, dim.size) for dim in window_dims]
    after = [WindowDim(dim.out, 1, dim.out) for dim in window_dims]
    return [(*after[:i], dim, *before[i + 1 :]) for i, dim in enumerate(window_dims)]

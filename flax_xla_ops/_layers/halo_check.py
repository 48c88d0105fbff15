"""Rejects a window that crosses the edge of a shard without a halo exchange."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.typing import ArrayLike

from flax_xla_ops._core.arguments import Padding, PerDim, parse_padding, parse_per_dim
from flax_xla_ops._core.manual_axes import axis_size, varying_axes
from flax_xla_ops._core.windows import dilated_size
from flax_xla_ops.spmd._shards.context import Halo, get_shard_context


def check_needs_no_halo(
    x: ArrayLike,
    y: jax.Array,
    window: Sequence[int],
    /,
    strides: PerDim,
    dilation: PerDim,
    padding: Padding,
    *,
    transposed: bool = False,
) -> None:
    """Raises if computing ``y`` from a shard ``x`` needed a neighbouring shard's rows.

    Both are ``[*batch, *spatial, features]``. Outside per-shard code there is nothing to check.
    """
    if (context := get_shard_context()) is None or not isinstance(x, jax.Array):
        return
    rank = len(window)
    if strides is not None and np.size(strides) == 0:
        strides = None
    strides = parse_per_dim("strides", strides, rank)
    spans = list(map(dilated_size, window, parse_per_dim("dilation", dilation, rank)))
    spatial_dims = range(x.ndim - 1 - rank, x.ndim - 1)

    for sharded in context.sharded_dims_over(varying_axes(x)):
        dim = sharded.find_non_batch_in(x)
        if dim is None or axis_size(sharded.axes) == 1 or dim not in spatial_dims:
            continue
        index, size = spatial_dims.index(dim), x.shape[dim]
        span, stride = spans[index], strides[index]
        dim_padding = (
            padding.upper() if isinstance(padding, str) else parse_padding(padding, rank, ())[index]
        )
        if span > stride:
            # Overlapping windows need a halo. A shard that has been resized may hold one that
            # the caller built without halo_exchange.
            has_halo = Halo(sharded.axes, size) in context.halos | context.flags.halos
            crosses_edge = size == sharded.local and not has_halo
        else:
            # Disjoint windows only have to tile the shard exactly.
            fine, coarse = (y, x) if transposed else (x, y)
            crosses_edge = fine.shape[dim] != coarse.shape[dim] * stride
        if crosses_edge or _is_padded(dim_padding, span, stride, transposed):
            raise ValueError(
                f"Dimension {dim} of this input is split over {sharded.axes}, and a window of "
                f"{span} at stride {stride} crosses the shards' edges. Extend it with "
                "spmd.halo_exchange and do not pad that dimension, or pass the full array and "
                "shard it with spmd.shard."
            )


def _is_padded(padding: str | tuple[int, int], span: int, stride: int, transposed: bool) -> bool:
    """Returns whether a window would read padding in place of a neighbouring shard's rows."""
    if not isinstance(padding, str):
        valid = (span - 1, max(span, stride) - 1) if transposed else (0, 0)
        return padding != valid
    if padding == "VALID":
        return False
    return span > (stride if transposed or padding.startswith("SAME") else 1)

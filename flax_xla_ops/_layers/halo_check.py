"""Refuses a window that crosses the edge of a shard without a halo exchange."""

from typing import Any

import jax
import numpy as np

from flax_xla_ops._core.arguments import parse_padding, parse_per_dim
from flax_xla_ops._core.manual_axes import axis_size, varying_axes
from flax_xla_ops._core.windows import dilated_size
from flax_xla_ops.spmd._shards.context import Halo, get_shard_context


def check_needs_no_halo(
    x: Any,
    y: jax.Array,
    window: Any,
    strides: Any,
    dilation: Any,
    padding: Any,
    *,
    transposed: bool = False,
) -> None:
    """Refuses windows that made ``y`` from one shard of ``x`` but reach into the next.

    Both are ``[*batch, *spatial, features]``.
    """
    if (context := get_shard_context()) is None or not isinstance(x, jax.Array):
        return
    strides = parse_per_dim("strides", strides if np.size(strides) else None, len(window))
    spans = list(map(dilated_size, window, parse_per_dim("dilation", dilation, len(window))))
    for sharded_dim in context.sharded_dims_over(varying_axes(x)):
        dim = sharded_dim.inner_dim_in(x)
        if (
            dim is None
            or axis_size(sharded_dim.axes) == 1
            or not 0 < x.ndim - 1 - dim <= len(spans)
        ):
            continue
        spatial, rows = dim - (x.ndim - 1 - len(spans)), x.shape[dim]
        span, stride = spans[spatial], strides[spatial]
        named = isinstance(padding, str)
        own = padding.upper() if named else parse_padding(padding, len(spans), ())[spatial]
        if span > stride:  # a size other than the input's may hold a halo made by hand
            wrong = (
                rows == sharded_dim.local
                and Halo(sharded_dim.axes, rows) not in context.halos | context.flags.halos
            )
        else:
            fine, coarse = (y, x) if transposed else (x, y)
            wrong = fine.shape[dim] != coarse.shape[dim] * stride
        if wrong or _pads(own, span, stride, transposed):
            raise ValueError(
                f"Dimension {dim} of this input is split over {sharded_dim.axes}, and a window of {span} "
                f"at stride {stride} crosses the shards' edges. Extend it with "
                "spmd.halo_exchange and do not pad that dimension, or keep the array whole and "
                "split it with spmd.shard."
            )


def _pads(padding: Any, span: int, stride: int, transposed: bool) -> bool:
    """Whether a window's padding takes the place of a neighbour's rows."""
    if not isinstance(padding, str):
        return padding != ((span - 1, max(span, stride) - 1) if transposed else (0, 0))
    if padding == "VALID":
        return False
    return span > (stride if transposed or padding.startswith("SAME") else 1)

"""``halo_exchange``, and the check that a window did not need one."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from flax_xla_ops._core.arguments import padding_pairs, per_axis
from flax_xla_ops._core.mesh import varying_axes
from flax_xla_ops._core.region import AxisNames, Halo, bound_axes, current_region, ways
from flax_xla_ops.ops.normalization import feature_dims
from flax_xla_ops.ops.windows.axis import dilated
from flax_xla_ops.spmd.collectives import permuted
from flax_xla_ops.spmd.mapping import takes_shards
from flax_xla_ops.spmd.replicas import padded_cut, position, real_rows


@takes_shards
def halo_exchange(
    x: Any,
    axis_name: AxisNames,
    width: int | tuple[int, int],
    axis: int = 0,
    *,
    fill: ArrayLike = 0,
    wrap: bool = False,
) -> Any:
    """Extends each device's part of dimension ``axis`` with its neighbours' nearest rows.

    A ``"VALID"`` window over the result gives this device's part of a padded window over the
    whole array. With no mesh, it pads.

    Args:
        x: ``Shards``, a local array in per-shard code, or a pytree of either.
        axis_name: The mesh axes that split the dimension.
        width: Rows on both sides, or ``(before, after)``. It may exceed a device's part.
        axis: The dimension.
        fill: What lies past the ends of the whole array, and in its padding rows.
        wrap: Join the two ends instead.

    Examples:
        >>> with jax.set_mesh(spmd.make_mesh(rows=2)):
        ...     parts = spmd.full_to_shard(jnp.arange(1, 5), jax.P("rows"))
        ...     print(spmd.shard_to_full(spmd.halo_exchange(parts, "rows", 1), jax.P("rows")))
        [0 1 2 3 2 3 4 0]
    """
    axes, widths = bound_axes(axis_name), per_axis("width", width, 2, least=0)

    def extended(leaf: Any) -> jax.Array:
        (dim,) = feature_dims(leaf, axis)
        return _extended(jnp.asarray(leaf), axes, widths, dim, fill, wrap)

    return jax.tree.map(extended, x)


def _extended(
    x: jax.Array, axes: tuple[Any, ...], widths: Sequence[int], dim: int, fill: Any, wrap: bool
) -> jax.Array:
    rows, devices = x.shape[dim], ways(axes)
    if rows == 0:
        raise ValueError(f"x has shape {x.shape}, with no rows along axis {dim} to exchange.")
    zeros = not isinstance(fill, jax.Array) and not np.any(fill)
    fill = jnp.asarray(fill).astype(x.dtype)
    if cut := padded_cut(axes, x.shape, dim):
        if wrap:
            raise ValueError(
                f"wrap is set, but {cut.full} rows split unevenly over {devices} devices, so "
                "padding lies between the ends. Split a multiple of the devices."
            )
        x = jnp.where(lax.broadcast_in_dim(real_rows(cut), x.shape, [dim]), x, fill)

    def from_neighbour(distance: int, count: int) -> jax.Array:
        start = rows - count if distance < 0 else 0
        sources = [(t + distance) % devices if wrap else t + distance for t in range(devices)]
        pairs = [(source, t) for t, source in enumerate(sources) if 0 <= source < devices]
        part = lax.slice_in_dim(x, start, start + count, axis=dim)
        arrived = permuted(part, axes, pairs)
        if wrap or zeros:
            return arrived
        source = position(axes) + distance
        return jnp.where((source >= 0) & (source < devices), arrived, fill)

    def side(direction: int, width: int) -> list[jax.Array]:
        hops = enumerate(range(width, 0, -rows), 1)
        return [from_neighbour(direction * hop, min(left, rows)) for hop, left in hops]

    if region := current_region():
        region.notes.halos.add(Halo(axes, rows + sum(widths)))
    return jnp.concatenate([*side(-1, widths[0])[::-1], x, *side(1, widths[1])], dim)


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
    if (region := current_region()) is None or not isinstance(x, jax.Array):
        return
    strides = per_axis("strides", strides if np.size(strides) else None, len(window))
    spans = list(map(dilated, window, per_axis("dilation", dilation, len(window))))
    for cut in region.cuts_over(varying_axes(x)):
        dim = cut.inner_dim_in(x)
        if dim is None or ways(cut.axes) == 1 or not 0 < x.ndim - 1 - dim <= len(spans):
            continue
        spatial, rows = dim - (x.ndim - 1 - len(spans)), x.shape[dim]
        span, stride = spans[spatial], strides[spatial]
        named = isinstance(padding, str)
        own = padding.upper() if named else padding_pairs(padding, len(spans), ())[spatial]
        if span > stride:  # a size other than the input's may hold a halo made by hand
            wrong = (
                rows == cut.local and Halo(cut.axes, rows) not in region.halos | region.notes.halos
            )
        else:
            fine, coarse = (y, x) if transposed else (x, y)
            wrong = fine.shape[dim] != coarse.shape[dim] * stride
        if wrong or _pads(own, span, stride, transposed):
            raise ValueError(
                f"Dimension {dim} of this input is split over {cut.axes}, and a window of {span} "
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

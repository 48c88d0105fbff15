"""``halo_exchange``, and the check that a window did not need one."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from flax_xla_ops._core.arguments import canonicalize_axes, parse_per_dim
from flax_xla_ops._core.manual_axes import axis_index, axis_size, resolve_bound_axes
from flax_xla_ops._core.types import AxisNames
from flax_xla_ops.spmd._collectives.collectives import permute_devices
from flax_xla_ops.spmd._shards.context import Halo, get_shard_context
from flax_xla_ops.spmd._shards.per_shard import takes_shards
from flax_xla_ops.spmd._shards.replicas import find_padded_dim, make_padding_mask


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
    axes, widths = resolve_bound_axes(axis_name), parse_per_dim("width", width, 2, least=0)

    def extended(leaf: Any) -> jax.Array:
        (dim,) = canonicalize_axes(leaf, axis)
        return _extended(jnp.asarray(leaf), axes, widths, dim, fill, wrap)

    return jax.tree.map(extended, x)


def _extended(
    x: jax.Array, axes: tuple[Any, ...], widths: Sequence[int], dim: int, fill: Any, wrap: bool
) -> jax.Array:
    rows, devices = x.shape[dim], axis_size(axes)
    if rows == 0:
        raise ValueError(f"x has shape {x.shape}, with no rows along axis {dim} to exchange.")
    zeros = not isinstance(fill, jax.Array) and not np.any(fill)
    fill = jnp.asarray(fill).astype(x.dtype)
    if sharded_dim := find_padded_dim(axes, x.shape, dim):
        if wrap:
            raise ValueError(
                f"wrap is set, but {sharded_dim.full} rows split unevenly over {devices} devices, so "
                "padding lies between the ends. Split a multiple of the devices."
            )
        x = jnp.where(lax.broadcast_in_dim(make_padding_mask(sharded_dim), x.shape, [dim]), x, fill)

    def from_neighbour(distance: int, count: int) -> jax.Array:
        start = rows - count if distance < 0 else 0
        sources = [(t + distance) % devices if wrap else t + distance for t in range(devices)]
        pairs = [(source, t) for t, source in enumerate(sources) if 0 <= source < devices]
        part = lax.slice_in_dim(x, start, start + count, axis=dim)
        arrived = permute_devices(part, axes, pairs)
        if wrap or zeros:
            return arrived
        source = axis_index(axes) + distance
        return jnp.where((source >= 0) & (source < devices), arrived, fill)

    def side(direction: int, width: int) -> list[jax.Array]:
        hops = enumerate(range(width, 0, -rows), 1)
        return [from_neighbour(direction * hop, min(left, rows)) for hop, left in hops]

    if context := get_shard_context():
        context.flags.halos.add(Halo(axes, rows + sum(widths)))
    return jnp.concatenate([*side(-1, widths[0])[::-1], x, *side(1, widths[1])], dim)

"""Exchanges boundary rows between neighbouring shards."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from flax_xla_ops._core.arguments import canonicalize_axes, parse_per_dim
from flax_xla_ops._core.manual_axes import axis_index, axis_size, resolve_bound_axes
from flax_xla_ops._core.types import AxisNames, BoundAxes, PyTree
from flax_xla_ops.spmd._collectives.collectives import permute_devices
from flax_xla_ops.spmd._shards.context import Halo, get_shard_context
from flax_xla_ops.spmd._shards.per_shard import takes_shards
from flax_xla_ops.spmd._shards.replicas import find_padded_dim, make_padding_mask


@takes_shards
def halo_exchange(
    x: PyTree,
    axis_name: AxisNames,
    width: int | tuple[int, int],
    axis: int = 0,
    *,
    fill: ArrayLike = 0,
    wrap: bool = False,
) -> PyTree:
    """Extends each shard along dimension ``axis`` with the nearest rows of its neighbours.

    A ``"VALID"`` window over the result gives this device's shard of a padded window over the
    full array. With no mesh, it only pads.

    Args:
        x: ``Shards``, a local array in per-shard code, or a pytree of either.
        axis_name: The mesh axes that split the dimension.
        width: The number of rows on each side, or ``(before, after)``. It may exceed the size
            of a shard.
        axis: The dimension to extend.
        fill: The value beyond the ends of the full array, and in its padding rows.
        wrap: Whether the two ends are neighbours, so that ``fill`` is not needed.

    Returns:
        ``x``, with ``before + after`` more rows along ``axis`` on each device.

    Raises:
        ValueError: If the dimension is empty, or is padded while ``wrap`` is set.

    Examples:
        >>> with jax.set_mesh(spmd.make_mesh(rows=2)):
        ...     shards = spmd.full_to_shard(jnp.arange(1, 5), jax.P("rows"))
        ...     print(spmd.shard_to_full(spmd.halo_exchange(shards, "rows", 1), jax.P("rows")))
        [0 1 2 3 2 3 4 0]
    """
    axes, widths = resolve_bound_axes(axis_name), parse_per_dim("width", width, 2, minimum=0)

    def extend_leaf(leaf: jax.Array) -> jax.Array:
        (dim,) = canonicalize_axes(leaf, axis)
        return _add_halos(jnp.asarray(leaf), axes, widths, dim, fill, wrap)

    return jax.tree.map(extend_leaf, x)


def _add_halos(
    x: jax.Array, axes: BoundAxes, widths: Sequence[int], dim: int, fill: ArrayLike, wrap: bool
) -> jax.Array:
    rows, devices = x.shape[dim], axis_size(axes)
    if rows == 0:
        raise ValueError(f"x has shape {x.shape}, with no rows along axis {dim} to exchange.")
    is_zero_fill = not isinstance(fill, jax.Array) and not np.any(fill)
    fill = jnp.asarray(fill).astype(x.dtype)
    if padded := find_padded_dim(axes, x.shape, dim):
        if wrap:
            raise ValueError(
                f"wrap is set, but {padded.full} rows split unevenly over {devices} devices, so "
                f"padding lies between the ends. Pass a multiple of {devices} rows."
            )
        x = jnp.where(lax.broadcast_in_dim(make_padding_mask(padded), x.shape, [dim]), x, fill)

    def receive_rows(offset: int, count: int) -> jax.Array:
        """Returns the nearest ``count`` rows of the device ``offset`` positions away."""
        start = rows - count if offset < 0 else 0
        sources = [(i + offset) % devices if wrap else i + offset for i in range(devices)]
        pairs = [(source, target) for target, source in enumerate(sources) if 0 <= source < devices]
        received = permute_devices(lax.slice_in_dim(x, start, start + count, axis=dim), axes, pairs)
        if wrap or is_zero_fill:  # A device with no source already receives zeros.
            return received
        source = axis_index(axes) + offset
        return jnp.where((source >= 0) & (source < devices), received, fill)

    def receive_halo(direction: int, width: int) -> list[jax.Array]:
        """Returns one side's halo in pieces, starting with the nearest neighbour's."""
        hops = enumerate(range(width, 0, -rows), 1)
        return [receive_rows(direction * hop, min(remaining, rows)) for hop, remaining in hops]

    if context := get_shard_context():
        context.flags.halos.add(Halo(axes, rows + sum(widths)))
    before, after = receive_halo(-1, widths[0]), receive_halo(1, widths[1])
    return jnp.concatenate([*reversed(before), x, *after], dim)

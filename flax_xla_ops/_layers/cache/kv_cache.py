"""Attention over a cache of keys and values, and its dropout on shards."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from flax_xla_ops._core.meshes import auto_partition
from flax_xla_ops._core.specs import check_is_spec, inherit_spec
from flax_xla_ops._layers.cache.append import (
    append,
    check_sequence_unsharded,
    fill_nan_rows,
    parse_buffer_shape,
)
from flax_xla_ops.spmd import shard

Attention = Callable[..., jax.Array]
"""``(query, key, value, *, mask, **options)``, on ``[*batch, length, heads, depth]``."""


class Cache(NamedTuple):
    """``[*batch, length, heads, depth]`` twice, then ``[*batch]`` twice."""

    keys: jax.Array
    values: jax.Array
    position: jax.Array
    overflowed: jax.Array


class Visible(NamedTuple):
    """What new queries attend to. ``mask`` is ``[*batch, 1, queries, keys]``."""

    keys: jax.Array
    values: jax.Array
    mask: jax.Array


def cache_specs(spec: jax.P | None, rank: int) -> list[jax.P]:
    """A spec for each part of a ``Cache``, or none."""
    if spec is None:
        return []
    check_is_spec("spec", spec)
    return [spec, spec, *[jax.P(*spec[: rank - 3])] * 2]


def empty_cache(shape: Any, dtype: Any, spec: jax.P | None) -> Cache:
    sizes, _, _ = parse_buffer_shape(shape, 0)
    if len(sizes) < 3:
        raise ValueError(f"shape is {sizes}. Pass (*batch, length, heads, depth).")
    keys, values = jnp.zeros(sizes, dtype), jnp.zeros(sizes, dtype)  # so both can be donated
    rows = sizes[:-3]
    return _placed(Cache(keys, values, jnp.zeros(rows, "int32"), jnp.zeros(rows, bool)), spec)


def append_to_cache(
    cache: Cache,
    key: jax.Array,
    value: jax.Array,
    *,
    lengths: ArrayLike | None,
    ring: bool,
    spec: jax.P | None,
    mask: jax.Array | None = None,
) -> tuple[Cache, Visible]:
    """Appends new tokens. Each sees itself and those before it that the cache could hold.

    ``mask`` hides more. Its last dimension counts the cache's slots, or just the new tokens.
    """
    axis, size = cache.keys.ndim - 3, cache.keys.shape[-3]
    check_sequence_unsharded(key, axis, spec)
    start = jnp.broadcast_to(cache.position, cache.keys.shape[:axis])
    buffers, end, overflowed = append(
        cache[:2], start, (key, value), axis=axis, lengths=lengths, ring=ring
    )
    after = _placed(Cache(buffers[0], buffers[1], end, overflowed), spec)
    keys, values, count = after.keys, after.values, key.shape[axis]
    new = positions(start, count)
    if not ring:
        held = jnp.arange(size)
    elif count == 1:
        held = _ring_positions(end, size)
    else:  # later tokens overwrite what earlier ones still see
        pairs = zip(cache[:2], (key, value), strict=True)
        keys, values = (_joined(old, x.astype(old.dtype), axis) for old, x in pairs)
        held = jnp.concatenate([_ring_positions(start, size), new], -1)

    held, asking = held[..., None, None, :], new[..., None, :, None]
    visible = (held >= 0) & (held <= asking) & (held > asking - size)
    if mask is not None:
        visible &= _over_keys(jnp.asarray(mask, bool), held - start[..., None, None, None], count)
    return after, Visible(keys, values, visible)


def nan_on_overflow(seen: Visible, overflowed: jax.Array) -> Visible:
    """With NaN in the rows that have overflowed."""
    return Visible(
        fill_nan_rows(overflowed, seen.keys), fill_nan_rows(overflowed, seen.values), seen.mask
    )


def attend_to_cache(
    attention: Attention, query: jax.Array, seen: Visible, overflowed: jax.Array
) -> Any:
    """Runs ``attention``. A row whose cache has overflowed is NaN."""

    def run(query: jax.Array, seen: Visible, overflowed: jax.Array) -> jax.Array:
        return fill_nan_rows(overflowed, attention(query, seen.keys, seen.values, mask=seen.mask))

    *batch, _, heads, _ = inherit_spec(jax.typeof(seen.values), query.shape)
    return auto_partition(run, (query, seen, overflowed), jax.P(*batch, None, heads))


def positions(start: jax.Array, count: int) -> jax.Array:
    """``[*batch, count]``: where new tokens stand in their sequences."""
    return start[..., None] + jnp.arange(count)


def _placed(cache: Cache, spec: jax.P | None) -> Cache:
    specs = cache_specs(spec, cache.keys.ndim)
    return Cache(*map(shard, cache, specs)) if specs else cache


def _ring_positions(end: jax.Array, size: int) -> jax.Array:
    """Which token each slot holds once ``end`` have been written. Negative if none."""
    last = end[..., None] - 1
    return last - (last - jnp.arange(size)) % size


def _joined(old: jax.Array, new: jax.Array, axis: int) -> jax.Array:
    now = jax.typeof(old).sharding
    if now.mesh.explicit_axes:
        whole = jax.P(*(None if dim == axis else entry for dim, entry in enumerate(now.spec)))
        old, new = jax.reshard((old, new), now.update(spec=whole))
    return jnp.concatenate([old, new], axis)


def _over_keys(mask: jax.Array, offsets: jax.Array, count: int) -> jax.Array:
    """``offsets`` is each key's place among the new tokens, and negative for earlier ones."""
    if mask.shape[-1] == 1 or mask.shape[-1] == offsets.shape[-1] != count:
        return mask
    if mask.shape[-1] != count:
        raise ValueError(
            f"mask has shape {mask.shape}. Its last dimension must count the {count} new tokens "
            f"or the {offsets.shape[-1]} keys that they see."
        )
    rows = jnp.broadcast_shapes(mask.shape[:-1], offsets.shape[:-1])
    chosen = jnp.broadcast_to(jnp.clip(offsets, 0, count - 1), (*rows, offsets.shape[-1]))
    return (offsets < 0) | jnp.take_along_axis(jnp.broadcast_to(mask, (*rows, count)), chosen, -1)

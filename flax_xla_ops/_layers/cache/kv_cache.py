"""A cache of attention's keys and values: appending to it, and attending to it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from flax_xla_ops._core.meshes import auto_partition
from flax_xla_ops._core.specs import check_is_spec, inherit_spec
from flax_xla_ops._layers.cache.append import append, fill_nan_rows, parse_buffer_shape
from flax_xla_ops._layers.sequence_check import check_sequence_unsharded
from flax_xla_ops.spmd import shard

AttentionFn: TypeAlias = Callable[..., jax.Array]
"""Called as ``f(query, key, value, mask=mask)``, on ``[*batch, length, heads, depth]``."""


class CacheState(NamedTuple):
    """The cached tokens, and each row's write position and whether it has overflowed."""

    keys: jax.Array  # [*batch, length, heads, depth]
    values: jax.Array  # [*batch, length, heads, depth]
    position: jax.Array  # [*batch]
    overflowed: jax.Array  # [*batch]


class AttentionInputs(NamedTuple):
    """What the new tokens' queries attend to."""

    keys: jax.Array
    values: jax.Array
    mask: jax.Array  # [*batch, 1, queries, keys]


def init_state(shape: Sequence[int], dtype: DTypeLike, spec: jax.P | None) -> CacheState:
    """Returns an empty cache, sharded by ``spec``."""
    shape, _, _ = parse_buffer_shape(shape, 0)
    if len(shape) < 3:
        raise ValueError(f"shape is {shape}. Pass (*batch, length, heads, depth).")
    keys, values = jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)  # two, so both can be donated
    batch_shape = shape[:-3]
    state = CacheState(keys, values, jnp.zeros(batch_shape, "int32"), jnp.zeros(batch_shape, bool))
    return _shard_state(state, spec)


def make_specs(spec: jax.P | None, rank: int) -> list[jax.P]:
    """Returns a spec for each field of a ``CacheState``, or an empty list without ``spec``."""
    if spec is None:
        return []
    check_is_spec("spec", spec)
    batch_spec = jax.P(*spec[: rank - 3])
    return [spec, spec, batch_spec, batch_spec]


def append_to_cache(
    state: CacheState,
    key: jax.Array,
    value: jax.Array,
    *,
    lengths: ArrayLike | None,
    ring: bool,
    spec: jax.P | None,
    mask: jax.Array | None = None,
) -> tuple[CacheState, AttentionInputs]:
    """Appends new tokens, and returns the next state and what those tokens attend to.

    Each token sees itself and the tokens before it, up to the cache's length in all. ``mask`` hides
    more. Its last dimension covers either all the keys or only the new tokens.
    """
    axis, capacity = state.keys.ndim - 3, state.keys.shape[-3]
    check_sequence_unsharded(key, axis, spec)
    start = jnp.broadcast_to(state.position, state.keys.shape[:axis])
    (keys, values), end, overflowed = append(
        (state.keys, state.values), start, (key, value), axis=axis, lengths=lengths, ring=ring
    )
    new_state = _shard_state(CacheState(keys, values, end, overflowed), spec)

    keys, values, count = new_state.keys, new_state.values, key.shape[axis]
    query_positions = make_positions(start, count)
    if not ring:
        key_positions = jnp.arange(capacity)
    elif count == 1:
        key_positions = _find_ring_positions(end, capacity)
    else:
        # Later tokens overwrite slots that earlier ones still see, so use the old cache.
        keys = _concatenate_tokens(state.keys, key, axis)
        values = _concatenate_tokens(state.values, value, axis)
        old_positions = _find_ring_positions(start, capacity)
        key_positions = jnp.concatenate([old_positions, query_positions], -1)

    k, q = key_positions[..., None, None, :], query_positions[..., None, :, None]
    visible = (k >= 0) & (k <= q) & (k > q - capacity)
    if mask is not None:
        visible &= _expand_mask(jnp.asarray(mask, bool), k - start[..., None, None, None], count)
    return new_state, AttentionInputs(keys, values, visible)


def attend_to_cache(
    attention_fn: AttentionFn, query: jax.Array, inputs: AttentionInputs, overflowed: jax.Array
) -> jax.Array:
    """Runs ``attention_fn``, and fills the output's overflowed rows with NaN."""

    def run(query: jax.Array, inputs: AttentionInputs, overflowed: jax.Array) -> jax.Array:
        output = attention_fn(query, inputs.keys, inputs.values, mask=inputs.mask)
        return fill_nan_rows(overflowed, output)

    *batch, _, heads, _ = inherit_spec(jax.typeof(inputs.values), query.shape)
    return auto_partition(run, (query, inputs, overflowed), jax.P(*batch, None, heads))


def nan_on_overflow(inputs: AttentionInputs, overflowed: jax.Array) -> AttentionInputs:
    """Fills the overflowed rows of the keys and values with NaN."""
    keys, values = fill_nan_rows(overflowed, inputs.keys), fill_nan_rows(overflowed, inputs.values)
    return AttentionInputs(keys, values, inputs.mask)


def make_positions(start: jax.Array, count: int) -> jax.Array:
    """Returns the ``[*batch, count]`` positions of new tokens in their sequences."""
    return start[..., None] + jnp.arange(count)


def _shard_state(state: CacheState, spec: jax.P | None) -> CacheState:
    if spec is None:
        return state
    return CacheState(*map(shard, state, make_specs(spec, state.keys.ndim)))


def _find_ring_positions(end: jax.Array, capacity: int) -> jax.Array:
    """Returns the position of the token in each slot after ``end`` writes, negative if empty."""
    last = end[..., None] - 1
    return last - (last - jnp.arange(capacity)) % capacity


def _concatenate_tokens(old: jax.Array, new: jax.Array, axis: int) -> jax.Array:
    """Concatenates along ``axis``, which is first replicated over any Explicit mesh axes."""
    new = new.astype(old.dtype)
    sharding = jax.typeof(old).sharding
    if sharding.mesh.explicit_axes:
        spec = jax.P(*(None if dim == axis else entry for dim, entry in enumerate(sharding.spec)))
        old, new = jax.reshard((old, new), sharding.update(spec=spec))
    return jnp.concatenate([old, new], axis)


def _expand_mask(mask: jax.Array, offsets: jax.Array, count: int) -> jax.Array:
    """Expands a mask over the ``count`` new tokens to all the keys. Older keys stay visible.

    ``offsets`` is each key's index among the new tokens, and is negative for older keys.
    """
    num_keys = offsets.shape[-1]
    if mask.shape[-1] == 1 or mask.shape[-1] == num_keys != count:
        return mask
    if mask.shape[-1] != count:
        raise ValueError(
            f"mask has shape {mask.shape}. Its last dimension must count the {count} new tokens "
            f"or the {num_keys} keys that they see."
        )
    rows = jnp.broadcast_shapes(mask.shape[:-1], offsets.shape[:-1])
    indices = jnp.broadcast_to(jnp.clip(offsets, 0, count - 1), (*rows, num_keys))
    return (offsets < 0) | jnp.take_along_axis(jnp.broadcast_to(mask, (*rows, count)), indices, -1)

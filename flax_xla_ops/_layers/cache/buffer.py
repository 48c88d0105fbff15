"""The state of a ``DynamicUpdateSlice`` layer, and appending to it."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from flax_xla_ops._core.specs import check_is_spec
from flax_xla_ops._layers.cache.append import append, fill_nan_rows, parse_buffer_shape
from flax_xla_ops._layers.sequence_check import check_sequence_unsharded
from flax_xla_ops.spmd import shard


class BufferState(NamedTuple):
    """A buffer, and for each of its rows the write position and whether it has overflowed."""

    buffer: jax.Array
    position: jax.Array
    overflowed: jax.Array


def init_state(
    shape: Sequence[int], axis: int, dtype: DTypeLike, spec: jax.P | None
) -> BufferState:
    """Returns an empty buffer, sharded by ``spec``."""
    shape, axis, rows = parse_buffer_shape(shape, axis)
    state = BufferState(jnp.zeros(shape, dtype), jnp.zeros(rows, "int32"), jnp.zeros(rows, bool))
    return _shard_state(state, spec, axis)


def make_specs(spec: jax.P | None, axis: int) -> list[jax.P]:
    """Returns a spec for each field of a ``BufferState``, or an empty list without ``spec``."""
    if spec is None:
        return []
    check_is_spec("spec", spec)
    row_spec = jax.P(*spec[: min(axis, 1)])
    return [spec, row_spec, row_spec]


def append_to_buffer(
    buffer: jax.Array,
    position: jax.Array,
    update: ArrayLike,
    lengths: ArrayLike | None,
    axis: int,
    ring: bool,
    spec: jax.P | None,
) -> tuple[jax.Array, BufferState]:
    """Appends ``update``, and returns the layer's output and its next state."""
    check_sequence_unsharded(jnp.asarray(update), axis, spec)
    (buffer,), position, overflowed = append(
        [buffer], position, [update], axis=axis, lengths=lengths, ring=ring
    )
    state = _shard_state(BufferState(buffer, position, overflowed), spec, axis)
    output = state.buffer if ring else fill_nan_rows(state.overflowed, state.buffer)
    return output, state


def _shard_state(state: BufferState, spec: jax.P | None, axis: int) -> BufferState:
    return state if spec is None else BufferState(*map(shard, state, make_specs(spec, axis)))

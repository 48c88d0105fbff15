"""``DynamicUpdateSlice``'s state: a buffer, its rows' positions, and which have overflowed."""

from typing import Any

import jax
import jax.numpy as jnp

from flax_xla_ops._core.specs import check_is_spec
from flax_xla_ops._layers.cache.append import (
    append,
    check_sequence_unsharded,
    fill_nan_rows,
    parse_buffer_shape,
)
from flax_xla_ops.spmd import shard


def make_specs(spec: jax.P | None, axis: int) -> list[jax.P]:
    """A spec for each part of the state, or none."""
    if spec is None:
        return []
    check_is_spec("spec", spec)
    return [spec, *[jax.P(*spec[: min(axis, 1)])] * 2]


def init_state(shape: Any, axis: int, dtype: Any, spec: jax.P | None) -> list[jax.Array]:
    sizes, dim, rows = parse_buffer_shape(shape, axis)
    return _placed(
        [jnp.zeros(sizes, dtype), jnp.zeros(rows, "int32"), jnp.zeros(rows, bool)], spec, dim
    )


def append_to_buffer(
    buffer: jax.Array,
    position: jax.Array,
    update: Any,
    lengths: Any,
    axis: int,
    ring: bool,
    spec: jax.P | None,
) -> tuple[jax.Array, list[jax.Array]]:
    """The layer's output and its next state."""
    check_sequence_unsharded(jnp.asarray(update), axis, spec)
    (buffer,), *rows = append([buffer], position, [update], axis=axis, lengths=lengths, ring=ring)
    state = _placed([buffer, *rows], spec, axis)
    return state[0] if ring else fill_nan_rows(state[2], state[0]), state


def _placed(state: list[Any], spec: jax.P | None, axis: int) -> list[jax.Array]:
    return state if spec is None else list(map(shard, state, make_specs(spec, axis)))

"""``DynamicUpdateSlice``'s state: a buffer, its rows' positions, and which have overflowed."""

from typing import Any

import jax
import jax.numpy as jnp

from flax_xla_ops._layers.attention import check_whole_sequence
from flax_xla_ops.ops.buffers import append, layout, nan_where
from flax_xla_ops.spmd import shard
from flax_xla_ops.spmd.specs import check_is_spec


def specs(spec: jax.P | None, axis: int) -> list[jax.P]:
    """A spec for each part of the state, or none."""
    if spec is None:
        return []
    check_is_spec("spec", spec)
    return [spec, *[jax.P(*spec[: min(axis, 1)])] * 2]


def empty(shape: Any, axis: int, dtype: Any, spec: jax.P | None) -> list[jax.Array]:
    sizes, dim, rows = layout(shape, axis)
    return _placed(
        [jnp.zeros(sizes, dtype), jnp.zeros(rows, "int32"), jnp.zeros(rows, bool)], spec, dim
    )


def appended(
    buffer: jax.Array,
    position: jax.Array,
    update: Any,
    lengths: Any,
    axis: int,
    ring: bool,
    spec: jax.P | None,
) -> tuple[jax.Array, list[jax.Array]]:
    """The layer's output and its next state."""
    check_whole_sequence(jnp.asarray(update), axis, spec)
    (buffer,), *rows = append([buffer], position, [update], axis=axis, lengths=lengths, ring=ring)
    state = _placed([buffer, *rows], spec, axis)
    return state[0] if ring else nan_where(state[2], state[0]), state


def _placed(state: list[Any], spec: jax.P | None, axis: int) -> list[jax.Array]:
    return state if spec is None else list(map(shard, state, specs(spec, axis)))

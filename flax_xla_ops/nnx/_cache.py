"""Layers that hold state for decoding."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from flax_xla_ops._layers.cache import buffer, kv_cache
from flax_xla_ops._layers.cache.append import parse_buffer_shape
from flax_xla_ops._layers.cache.kv_cache import AttentionFn, AttentionInputs, CacheState
from flax_xla_ops.spmd._shards.per_shard import takes_shards


class DynamicUpdateSlice(nnx.Module):
    """Appends to a buffer along ``axis``, with a write position for each row.

    The rows are the first dimension, unless that is ``axis``. Writing past the end raises
    ``IndexError``. A traced call instead drops that row's write, sets ``overflowed``, and returns
    NaN for the row if the buffer holds floats.

    Args:
        shape: The buffer's shape.
        axis: The dimension to append along.
        dtype: The buffer's dtype. Updates are cast to it.
        ring: Whether to wrap around to the start of a full buffer.
        spec: The buffer's sharding.

    Attributes:
        buffer: The entries. Like the next two, it is an ``nnx.Cache``.
        position: How many entries have been appended to each row. Set it to rewind.
        overflowed: For each row, whether that is more than the buffer holds.

    Examples:
        >>> log = nnx.DynamicUpdateSlice((2, 4), axis=1, dtype="int32")
        >>> _ = log(jnp.array([[1, 2], [3, 0]]), lengths=jnp.array([2, 1]))
        >>> print(log(jnp.array([[8], [9]])))
        [[1 2 8 0]
         [3 9 0 0]]
    """

    def __init__(
        self,
        shape: Sequence[int],
        axis: int,
        *,
        dtype: DTypeLike = jnp.float32,
        ring: bool = False,
        spec: jax.P | None = None,
    ) -> None:
        _, self.axis, _ = parse_buffer_shape(shape, axis)
        self.ring, self.spec = ring, spec
        state = buffer.init_state(shape, axis, dtype, spec)
        self.buffer, self.position, self.overflowed = map(nnx.Cache, state)

    @takes_shards
    def __call__(self, update: ArrayLike, lengths: ArrayLike | None = None) -> jax.Array:
        """Appends ``update``, and returns the buffer.

        Args:
            update: Shaped like the buffer, but of any length along ``axis``.
            lengths: For each row, how many leading entries to append. The default is all.
        """
        y, state = buffer.append_to_buffer(
            self.buffer[...], self.position[...], update, lengths, self.axis, self.ring, self.spec
        )
        _assign(self._variables(), state)
        return y

    def variable_specs(self) -> Iterator[tuple[nnx.Variable, jax.P]]:
        """Yields each state variable with its spec, if the layer has a ``spec``."""
        return zip(self._variables(), buffer.make_specs(self.spec, self.axis), strict=False)

    def _variables(self) -> list[nnx.Variable]:
        return [self.buffer, self.position, self.overflowed]


class KVCache(nnx.Module):
    """Caches attention's keys and values, with a write position for each row of the batch.

    It overflows as ``DynamicUpdateSlice`` does.

    Args:
        shape: ``(*batch, length, heads, depth)``, where ``length`` is how many tokens it holds.
        dtype: The dtype of the stored keys and values.
        ring: Whether to keep a sliding window, in which each token sees the last ``length``
            tokens, itself included.
        spec: The sharding of the keys and values.

    Examples:
        >>> cache, x = nnx.KVCache((1, 8, 2, 4)), jnp.ones((1, 3, 2, 4))
        >>> cache.attend(x, x, x).shape, cache.position[...].tolist()
        ((1, 3, 2, 4), [3])
    """

    def __init__(
        self,
        shape: Sequence[int],
        *,
        dtype: DTypeLike = jnp.float32,
        ring: bool = False,
        spec: jax.P | None = None,
    ) -> None:
        self.ring, self.spec = ring, spec
        state = kv_cache.init_state(shape, dtype, spec)
        self.keys, self.values, self.position, self.overflowed = map(nnx.Cache, state)

    @takes_shards
    def __call__(
        self, key: jax.Array, value: jax.Array, lengths: ArrayLike | None = None
    ) -> AttentionInputs:
        """Appends new tokens, and returns what their queries attend to.

        Prefer ``attend`` where it fits: it saves the pass over the cache that fills overflowed rows
        with NaN.

        Args:
            key: ``[*batch, tokens, heads, depth]``.
            value: Shaped like ``key``.
            lengths: For each row, how many leading tokens to append. The default is all.

        Returns:
            A named tuple of ``keys``, ``values`` and a causal ``mask``, which is
            ``[*batch, 1, tokens, keys]``.
        """
        return kv_cache.nan_on_overflow(self._append(key, value, lengths), self.overflowed[...])

    @takes_shards
    def attend(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        lengths: ArrayLike | None = None,
        *,
        attention_fn: AttentionFn = nnx.dot_product_attention,
    ) -> jax.Array:
        """Appends new tokens, and attends causally to all the cached ones.

        Args:
            query: ``[*batch, tokens, heads, depth]``.
            key: ``[*batch, tokens, heads, depth]``.
            value: Shaped like ``key``.
            lengths: For each row, how many leading tokens to append. The default is all.
            attention_fn: Called as ``attention_fn(query, keys, values, mask=mask)``.

        Returns:
            The attention's output, shaped like ``query``.
        """
        inputs = self._append(key, value, lengths)
        return kv_cache.attend_to_cache(attention_fn, query, inputs, self.overflowed[...])

    def variable_specs(self) -> Iterator[tuple[nnx.Variable, jax.P]]:
        """Yields each state variable with its spec, if the layer has a ``spec``."""
        specs = kv_cache.make_specs(self.spec, self.keys.ndim)
        return zip(self._variables(), specs, strict=False)

    def _variables(self) -> list[nnx.Variable]:
        return [self.keys, self.values, self.position, self.overflowed]

    def _append(
        self, key: jax.Array, value: jax.Array, lengths: ArrayLike | None
    ) -> AttentionInputs:
        return append_to_variables(
            self._variables(), key, value, lengths=lengths, ring=self.ring, spec=self.spec
        )


def append_to_variables(
    variables: Sequence[nnx.Variable], key: jax.Array, value: jax.Array, **options: Any
) -> AttentionInputs:
    """Runs ``kv_cache.append_to_cache`` on the ``CacheState`` that ``variables`` hold."""
    state = CacheState(*(variable[...] for variable in variables))
    state, inputs = kv_cache.append_to_cache(state, key, value, **options)
    _assign(variables, state)
    return inputs


def _assign(variables: Sequence[nnx.Variable], arrays: Sequence[jax.Array]) -> None:
    for variable, array in zip(variables, arrays, strict=True):
        variable.set_value(array)

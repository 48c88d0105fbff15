"""Layers that hold state for decoding, in the ``cache`` collection."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from jax.typing import ArrayLike, DTypeLike

from flax_xla_ops._layers.cache import buffer, kv_cache
from flax_xla_ops._layers.cache.append import parse_buffer_shape
from flax_xla_ops._layers.cache.buffer import BufferState
from flax_xla_ops._layers.cache.kv_cache import AttentionFn, AttentionInputs, CacheState
from flax_xla_ops.linen._lifting import takes_shards


class DynamicUpdateSlice(linen.Module):
    """Appends to a buffer along ``axis``, with a write position for each row.

    The rows are the first dimension, unless that is ``axis``. Writing past the end raises
    ``IndexError``. A traced call instead drops that row's write, sets ``overflowed``, and returns
    NaN for the row if the buffer holds floats.

    The ``cache`` collection holds ``buffer``, ``position`` and ``overflowed``, as the attributes of
    ``nnx.DynamicUpdateSlice`` do. ``init`` leaves the buffer empty.

    Attributes:
        shape: The buffer's shape.
        axis: The dimension to append along.
        dtype: The buffer's dtype. Updates are cast to it.
        ring: Whether to wrap around to the start of a full buffer.
        spec: The buffer's sharding.

    Examples:
        >>> from flax_xla_ops import linen
        >>> log, update = linen.DynamicUpdateSlice((1, 4), 1, dtype="int32"), jnp.array([[1, 2]])
        >>> variables = log.init(jax.random.key(0), update)
        >>> y, variables = log.apply(variables, update, mutable="cache")
        >>> print(y, variables["cache"]["position"])
        [[1 2 0 0]] [2]
    """

    shape: Sequence[int]
    axis: int
    _: KW_ONLY
    dtype: DTypeLike = jnp.float32
    ring: bool = False
    spec: jax.P | None = None

    def setup(self) -> None:
        """Creates the empty state, unless the ``cache`` collection already has it."""
        init = partial(buffer.init_state, self.shape, self.axis, self.dtype, self.spec)
        init_variables(self, BufferState._fields, init)

    @takes_shards
    def __call__(self, update: ArrayLike, lengths: ArrayLike | None = None) -> jax.Array:
        """Appends ``update``, and returns the buffer.

        Args:
            update: Shaped like the buffer, but of any length along ``axis``.
            lengths: For each row, how many leading entries to append. The default is all.
        """
        state = BufferState(*read_variables(self, BufferState._fields))
        _, axis, _ = parse_buffer_shape(self.shape, self.axis)
        y, state = buffer.append_to_buffer(
            state.buffer, state.position, update, lengths, axis, self.ring, self.spec
        )
        write_variables(self, BufferState._fields, state)
        return y

    @linen.nowrap
    def variable_specs(self) -> dict[str, jax.P]:
        """Returns the spec of each state variable by name, if the layer has a ``spec``."""
        _, axis, _ = parse_buffer_shape(self.shape, self.axis)
        specs = buffer.make_specs(self.spec, axis)
        return dict(zip(BufferState._fields, specs, strict=False))


class KVCache(linen.Module):
    """Caches attention's keys and values, with a write position for each row of the batch.

    It overflows as ``DynamicUpdateSlice`` does. The ``cache`` collection holds ``keys``,
    ``values``, ``position`` and ``overflowed``. ``init`` leaves the cache empty.

    Attributes:
        shape: ``(*batch, length, heads, depth)``, where ``length`` is how many tokens it holds.
        dtype: The dtype of the stored keys and values.
        ring: Whether to keep a sliding window, in which each token sees the last ``length``
            tokens, itself included.
        spec: The sharding of the keys and values.

    Examples:
        >>> from flax_xla_ops import linen
        >>> cache, x = linen.KVCache((1, 8, 2, 4)), jnp.ones((1, 3, 2, 4))
        >>> y, variables = cache.apply({}, x, x, x, method="attend", mutable="cache")
        >>> y.shape, variables["cache"]["position"].tolist()
        ((1, 3, 2, 4), [3])
    """

    shape: Sequence[int]
    _: KW_ONLY
    dtype: DTypeLike = jnp.float32
    ring: bool = False
    spec: jax.P | None = None

    def setup(self) -> None:
        """Creates the empty state, unless the ``cache`` collection already has it."""
        init = partial(kv_cache.init_state, self.shape, self.dtype, self.spec)
        init_variables(self, CacheState._fields, init)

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
        return kv_cache.nan_on_overflow(*self._append(key, value, lengths))

    @takes_shards
    def attend(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        lengths: ArrayLike | None = None,
        *,
        attention_fn: AttentionFn = linen.dot_product_attention,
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
        return kv_cache.attend_to_cache(attention_fn, query, *self._append(key, value, lengths))

    @linen.nowrap
    def variable_specs(self) -> dict[str, jax.P]:
        """Returns the spec of each state variable by name, if the layer has a ``spec``."""
        specs = kv_cache.make_specs(self.spec, len(self.shape))
        return dict(zip(CacheState._fields, specs, strict=False))

    @linen.nowrap
    def _append(
        self, key: jax.Array, value: jax.Array, lengths: ArrayLike | None
    ) -> tuple[AttentionInputs, jax.Array]:
        state = CacheState(*read_variables(self, CacheState._fields))
        state, inputs = kv_cache.append_to_cache(
            state, key, value, lengths=lengths, ring=self.ring, spec=self.spec
        )
        write_variables(self, CacheState._fields, state)
        return inputs, state.overflowed


def init_variables(
    layer: linen.Module, names: Sequence[str], init: Callable[[], Sequence[jax.Array]]
) -> None:
    """Creates the ``cache`` variables called ``names`` from ``init()``, unless they exist."""
    if not layer.has_variable("cache", names[0]):
        for name, array in zip(names, init(), strict=True):
            layer.put_variable("cache", name, array)


def read_variables(layer: linen.Module, names: Sequence[str]) -> list[Any]:
    return [layer.get_variable("cache", name) for name in names]


def write_variables(layer: linen.Module, names: Sequence[str], arrays: Sequence[jax.Array]) -> None:
    """Updates the ``cache`` variables, except during ``init``, which leaves them empty."""
    if not layer.is_initializing():
        for name, array in zip(names, arrays, strict=True):
            layer.put_variable("cache", name, array)

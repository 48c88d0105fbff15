"""``DynamicUpdateSlice`` and ``KVCache``."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from flax_xla_ops._layers.cache import buffer, kv_cache
from flax_xla_ops._layers.cache.append import parse_buffer_shape
from flax_xla_ops.spmd._shards.per_shard import takes_shards


class DynamicUpdateSlice(nnx.Module):
    """A buffer that each call appends to along ``axis``, with a write position for each row.

    The rows are the first dimension, unless that is ``axis``. Writing past the end raises. When
    the call is traced, that row's write is dropped, ``overflowed`` is set, and its output is NaN.

    Args:
        shape: The buffer's.
        axis: The dimension that fills up.
        dtype: The buffer's. Updates are converted to it.
        ring: Go on at the start of a full buffer.
        spec: How the buffer lies on the mesh.

    Attributes:
        buffer: An ``nnx.Cache``, as the next two are.
        position: How many entries each row has been given. Set it to rewind.
        overflowed: Whether that is more than it holds.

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
        self.axis, self.ring, self.spec = parse_buffer_shape(shape, axis)[1], ring, spec
        arrays = buffer.init_state(shape, axis, dtype, spec)
        self.buffer, self.position, self.overflowed = map(nnx.Cache, arrays)

    @takes_shards
    def __call__(self, update: Any, lengths: Any = None) -> Any:
        """Appends ``update``, or each row's first ``lengths`` entries. Returns the buffer."""
        before = (self.buffer[...], self.position[...])
        y, after = buffer.append_to_buffer(
            *before, update, lengths, self.axis, self.ring, self.spec
        )
        store(self._variables(), after)
        return y

    def variable_specs(self) -> Iterator[tuple[nnx.Variable, jax.P]]:
        """How ``per_shard`` lays out the variables."""
        return zip(self._variables(), buffer.make_specs(self.spec, self.axis), strict=False)

    def _variables(self) -> list[nnx.Variable]:
        return [self.buffer, self.position, self.overflowed]


class KVCache(nnx.Module):
    """Attention's keys and values so far, with a position for each row of the batch.

    It overflows as ``DynamicUpdateSlice`` does. With ``ring``, each token sees the last ``length``
    tokens, itself included.

    Args:
        shape: ``(*batch, length, heads, depth)``.
        dtype: What is stored.
        ring: Keep a sliding window.
        spec: How the keys and values lie on the mesh.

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
        arrays = kv_cache.empty_cache(shape, dtype, spec)
        self.keys, self.values, self.position, self.overflowed = map(nnx.Cache, arrays)

    @takes_shards
    def __call__(self, key: Any, value: Any, lengths: Any = None) -> kv_cache.Visible:
        """Appends new tokens, and returns the ``keys``, ``values`` and ``mask`` for their queries.

        Marking an overflow in these takes a pass over the cache, which ``attend`` saves.
        """
        return kv_cache.nan_on_overflow(self._extend(key, value, lengths), self.overflowed[...])

    @takes_shards
    def attend(
        self,
        query: Any,
        key: Any,
        value: Any,
        lengths: Any = None,
        *,
        attention_fn: kv_cache.Attention = nnx.dot_product_attention,
    ) -> Any:
        """Appends new tokens, and returns their causal attention over all so far."""
        seen = self._extend(key, value, lengths)
        return kv_cache.attend_to_cache(attention_fn, query, seen, self.overflowed[...])

    def variable_specs(self) -> Iterator[tuple[nnx.Variable, jax.P]]:
        """How ``per_shard`` lays out the variables."""
        specs = kv_cache.cache_specs(self.spec, self.keys.ndim)
        return zip(self._variables(), specs, strict=False)

    def _variables(self) -> list[nnx.Variable]:
        return [self.keys, self.values, self.position, self.overflowed]

    def _extend(self, key: jax.Array, value: jax.Array, lengths: Any) -> kv_cache.Visible:
        return extend(
            self._variables(), key, value, lengths=lengths, ring=self.ring, spec=self.spec
        )


def extend(variables: Sequence[Any], key: Any, value: Any, **options: Any) -> kv_cache.Visible:
    """``attention.extended``, on a cache that ``variables`` hold."""
    before = kv_cache.Cache(*(variable[...] for variable in variables))
    after, seen = kv_cache.append_to_cache(before, key, value, **options)
    store(variables, after)
    return seen


def store(variables: Sequence[nnx.Variable], arrays: Sequence[jax.Array]) -> None:
    for variable, array in zip(variables, arrays, strict=True):
        variable.set_value(array)

"""``DynamicUpdateSlice`` and ``KVCache``. Their state is in the ``cache`` collection."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from jax.typing import DTypeLike

from flax_xla_ops._layers.cache import buffer, kv_cache
from flax_xla_ops._layers.cache.append import parse_buffer_shape
from flax_xla_ops.linen._lifting import takes_shards

_BUFFER = ("buffer", "position", "overflowed")
_CACHE = kv_cache.Cache._fields


class DynamicUpdateSlice(linen.Module):
    """``nnx.DynamicUpdateSlice``: a buffer that each call appends to. ``init`` leaves it empty."""

    shape: Sequence[int]
    axis: int
    _: KW_ONLY
    dtype: DTypeLike = jnp.float32
    ring: bool = False
    spec: jax.P | None = None

    def setup(self) -> None:
        create(
            self, _BUFFER, lambda: buffer.init_state(self.shape, self.axis, self.dtype, self.spec)
        )

    @takes_shards
    def __call__(self, update: Any, lengths: Any = None) -> Any:
        """Appends ``update``, or each row's first ``lengths`` entries. Returns the buffer."""
        before = read(self, _BUFFER)
        axis = parse_buffer_shape(self.shape, self.axis)[1]
        y, after = buffer.append_to_buffer(
            before[0], before[1], update, lengths, axis, self.ring, self.spec
        )
        store(self, _BUFFER, after)
        return y

    @linen.nowrap
    def variable_specs(self) -> dict[str, jax.P]:
        """How the state lies on the mesh."""
        specs = buffer.make_specs(self.spec, parse_buffer_shape(self.shape, self.axis)[1])
        return dict(zip(_BUFFER, specs, strict=False))


class KVCache(linen.Module):
    """``nnx.KVCache``: attention's keys and values so far. ``init`` leaves it empty."""

    shape: Sequence[int]
    _: KW_ONLY
    dtype: DTypeLike = jnp.float32
    ring: bool = False
    spec: jax.P | None = None

    def setup(self) -> None:
        create(self, _CACHE, lambda: kv_cache.empty_cache(self.shape, self.dtype, self.spec))

    @takes_shards
    def __call__(self, key: Any, value: Any, lengths: Any = None) -> kv_cache.Visible:
        """Appends new tokens, and returns the ``keys``, ``values`` and ``mask`` to attend to."""
        return kv_cache.nan_on_overflow(*self._extend(key, value, lengths))

    @takes_shards
    def attend(
        self,
        query: Any,
        key: Any,
        value: Any,
        lengths: Any = None,
        *,
        attention_fn: kv_cache.Attention = linen.dot_product_attention,
    ) -> Any:
        """Appends new tokens, and returns their causal attention over all so far."""
        return kv_cache.attend_to_cache(attention_fn, query, *self._extend(key, value, lengths))

    @linen.nowrap
    def variable_specs(self) -> dict[str, jax.P]:
        """How the state lies on the mesh."""
        specs = kv_cache.cache_specs(self.spec, len(self.shape))
        return dict(zip(_CACHE, specs, strict=False))

    @linen.nowrap
    def _extend(self, key: Any, value: Any, lengths: Any) -> tuple[kv_cache.Visible, jax.Array]:
        before = read(self, _CACHE)
        after, seen = kv_cache.append_to_cache(
            kv_cache.Cache(*before), key, value, lengths=lengths, ring=self.ring, spec=self.spec
        )
        store(self, _CACHE, after)
        return seen, after.overflowed


def create(layer: linen.Module, names: Sequence[str], empty: Callable[[], Any]) -> None:
    if not layer.has_variable("cache", names[0]):
        for name, array in zip(names, empty(), strict=True):
            layer.put_variable("cache", name, array)


def read(layer: linen.Module, names: Sequence[str]) -> list[Any]:
    return [layer.get_variable("cache", name) for name in names]


def store(layer: linen.Module, names: Sequence[str], arrays: Sequence[jax.Array]) -> None:
    if not layer.is_initializing():
        for name, array in zip(names, arrays, strict=True):
            layer.put_variable("cache", name, array)

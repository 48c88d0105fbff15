"""``DynamicUpdateSlice`` and ``KVCache``. Their state is in the ``cache`` collection."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from jax.typing import DTypeLike

from flax_xla_ops._layers import attention, buffer
from flax_xla_ops.linen._lifting import takes_shards
from flax_xla_ops.ops.buffers import layout

_BUFFER = ("buffer", "position", "overflowed")
_CACHE = attention.Cache._fields


class DynamicUpdateSlice(linen.Module):
    """``nnx.DynamicUpdateSlice``: a buffer that each call appends to. ``init`` leaves it empty."""

    shape: Sequence[int]
    axis: int
    _: KW_ONLY
    dtype: DTypeLike = jnp.float32
    ring: bool = False
    spec: jax.P | None = None

    def setup(self) -> None:
        create(self, _BUFFER, lambda: buffer.empty(self.shape, self.axis, self.dtype, self.spec))

    @takes_shards
    def __call__(self, update: Any, lengths: Any = None) -> Any:
        """Appends ``update``, or each row's first ``lengths`` entries. Returns the buffer."""
        before = read(self, _BUFFER)
        axis = layout(self.shape, self.axis)[1]
        y, after = buffer.appended(
            before[0], before[1], update, lengths, axis, self.ring, self.spec
        )
        store(self, _BUFFER, after)
        return y

    @linen.nowrap
    def variable_specs(self) -> dict[str, jax.P]:
        """How the state lies on the mesh."""
        specs = buffer.specs(self.spec, layout(self.shape, self.axis)[1])
        return dict(zip(_BUFFER, specs, strict=False))


class KVCache(linen.Module):
    """``nnx.KVCache``: attention's keys and values so far. ``init`` leaves it empty."""

    shape: Sequence[int]
    _: KW_ONLY
    dtype: DTypeLike = jnp.float32
    ring: bool = False
    spec: jax.P | None = None

    def setup(self) -> None:
        create(self, _CACHE, lambda: attention.empty_cache(self.shape, self.dtype, self.spec))

    @takes_shards
    def __call__(self, key: Any, value: Any, lengths: Any = None) -> attention.Visible:
        """Appends new tokens, and returns the ``keys``, ``values`` and ``mask`` to attend to."""
        return attention.marked(*self._extend(key, value, lengths))

    @takes_shards
    def attend(
        self,
        query: Any,
        key: Any,
        value: Any,
        lengths: Any = None,
        *,
        attention_fn: attention.Attention = linen.dot_product_attention,
    ) -> Any:
        """Appends new tokens, and returns their causal attention over all so far."""
        return attention.attended(attention_fn, query, *self._extend(key, value, lengths))

    @linen.nowrap
    def variable_specs(self) -> dict[str, jax.P]:
        """How the state lies on the mesh."""
        specs = attention.cache_specs(self.spec, len(self.shape))
        return dict(zip(_CACHE, specs, strict=False))

    @linen.nowrap
    def _extend(self, key: Any, value: Any, lengths: Any) -> tuple[attention.Visible, jax.Array]:
        before = read(self, _CACHE)
        after, seen = attention.extended(
            attention.Cache(*before), key, value, lengths=lengths, ring=self.ring, spec=self.spec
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

"""``MultiHeadDotProductAttention`` and its other names."""

import inspect
from dataclasses import KW_ONLY, fields
from functools import partial
from typing import Any

import jax
from flax import linen

from flax_xla_ops import ops
from flax_xla_ops._core.signatures import extend_signature
from flax_xla_ops._layers.attention import check_inputs, dropout_key
from flax_xla_ops._layers.cache import kv_cache
from flax_xla_ops.linen._cache import create, read, store
from flax_xla_ops.linen._lifting import takes_shards
from flax_xla_ops.linen._linear import call_summing_wide, default_hooks

_STOCK = linen.MultiHeadDotProductAttention
_CACHE = ("cached_key", "cached_value", "cache_index", "overflowed")


class MultiHeadDotProductAttention(linen.MultiHeadDotProductAttention):
    """``flax.linen.MultiHeadDotProductAttention``, which decodes any number of tokens at a call.

    As in stock, the first call with ``decode`` makes a cache as long as its input. Each row of the
    batch has its own position in it, and it overflows as ``KVCache`` does.

    Attributes:
        ring: Keep a sliding window as long as the cache.
        cache_spec: How ``[*batch, length, heads, depth]`` lies on the mesh.
        quantize: ``"int8"`` for the four projections, as in ``ops.einsum``.
    """

    _: KW_ONLY
    ring: bool = False
    cache_spec: jax.P | None = None
    quantize: str | None = None

    def __post_init__(self) -> None:
        default_hooks(self, qkv_dot_general=ops.dot_general, out_dot_general=ops.dot_general)
        super().__post_init__()

    @linen.nowrap
    @takes_shards
    @extend_signature(_STOCK.__call__)
    def __call__(self, *inputs: Any, lengths: Any = None, **options: Any) -> Any:
        """Attends. In decoding, only each row's first ``lengths`` tokens enter the cache."""
        check_inputs(inputs, options, self.decode, lengths)
        with linen.intercept_methods(_projecting_wide):
            return self._through_stock(inputs, lengths, options)

    @linen.nowrap
    def _through_stock(self, inputs: Any, lengths: Any, options: dict[str, Any]) -> Any:
        if not self.decode and not jax.sharding.get_abstract_mesh().manual_axes:
            return _STOCK.__call__(self, *inputs, **options)

        # Stock does the projections, and passes its attention_fn the options that that names.
        hook = partial(self._attend, lengths)
        names = [*inspect.signature(self.attention_fn).parameters, "mask"]
        hook.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
            [
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY)
                for name in dict.fromkeys(names)
            ]
        )
        given = {field.name: getattr(self, field.name) for field in fields(_STOCK)}
        given |= {"decode": False, "attention_fn": hook, "parent": self.scope, "name": None}
        return _STOCK(**given)(*inputs, **options)

    @linen.nowrap
    def variable_specs(self) -> dict[str, jax.P]:
        """How the cache lies on the mesh."""
        keys: Any = self.get_variable("cache", _CACHE[0])
        specs = [] if keys is None else kv_cache.cache_specs(self.cache_spec, keys.ndim)
        return dict(zip(_CACHE, specs, strict=False))

    @linen.nowrap
    def _attend(self, lengths: Any, query: Any, key: Any, value: Any, **options: Any) -> jax.Array:
        if "dropout_rng" in options:
            rng = options["dropout_rng"]
            options["dropout_rng"] = dropout_key(rng, query, self.broadcast_dropout)
        decoding = self.decode and self.has_variable("cache", _CACHE[0])
        if self.decode:
            create(
                self, _CACHE, partial(kv_cache.empty_cache, key.shape, key.dtype, self.cache_spec)
            )
        if not decoding:
            return self.attention_fn(query, key, value, **options)
        layout = {"ring": self.ring, "spec": self.cache_spec, "mask": options.pop("mask")}
        after, seen = kv_cache.append_to_cache(
            kv_cache.Cache(*read(self, _CACHE)), key, value, lengths=lengths, **layout
        )
        store(self, _CACHE, after)
        return kv_cache.attend_to_cache(
            partial(self.attention_fn, **options), query, seen, after.overflowed
        )


class MultiHeadAttention(MultiHeadDotProductAttention, linen.MultiHeadAttention):
    """``MultiHeadDotProductAttention`` under its other name."""


class SelfAttention(MultiHeadDotProductAttention):
    """``flax.linen.SelfAttention``, which Flax is deprecating."""

    @linen.nowrap
    def __call__(  # type: ignore[override]
        self,
        inputs_q: Any,
        mask: Any = None,
        deterministic: bool | None = None,
        dropout_rng: Any = None,
        sow_weights: bool = False,
        *,
        lengths: Any = None,
    ) -> Any:
        """Attends to ``inputs_q`` itself."""
        options = {"mask": mask, "deterministic": deterministic, "dropout_rng": dropout_rng}
        return super().__call__(inputs_q, **options, sow_weights=sow_weights, lengths=lengths)


def _projecting_wide(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
    """Stock attention makes its own projections."""
    layer = context.module
    if type(layer) is not linen.DenseGeneral or layer.dot_general is None:
        return call(*args, **kwargs)
    return call_summing_wide(layer, "dot_general", partial(call, **kwargs), *args)

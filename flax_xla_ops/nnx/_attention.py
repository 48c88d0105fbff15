"""``MultiHeadAttention``."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from flax import nnx

from flax_xla_ops import ops
from flax_xla_ops._core.signatures import extend_signature
from flax_xla_ops._layers.attention import check_inputs, dropout_key
from flax_xla_ops._layers.cache import kv_cache
from flax_xla_ops._layers.linear import select_matmul
from flax_xla_ops.nnx._cache import extend
from flax_xla_ops.nnx._linear import LinearGeneral
from flax_xla_ops.nnx._stock import view
from flax_xla_ops.spmd._shards.per_shard import takes_shards

_WITH_ROPE = getattr(nnx, "dot_product_attention_with_rope", None)  # not in every Flax


class MultiHeadAttention(nnx.MultiHeadAttention):
    """``flax.nnx.MultiHeadAttention``, which decodes any number of tokens at a call.

    Each row of the batch has its own position in the cache, which overflows as ``KVCache`` does.

    Examples:
        >>> attend = nnx.MultiHeadAttention(2, 8, decode=True, rngs=nnx.Rngs(0))
        >>> attend.init_cache((2, 16, 8))
        >>> prompts = attend(jnp.ones((2, 5, 8)), lengths=jnp.array([5, 3]))
        >>> following = attend(jnp.ones((2, 1, 8)))
        >>> print(attend.cache_index[...])
        [6 4]
    """

    if not TYPE_CHECKING:  # editors show stock's signature

        @extend_signature(nnx.MultiHeadAttention.__init__)
        def __init__(self, *args: Any, quantize: str | None = None, **kwargs: Any) -> None:
            for hook in "qkv_dot_general", "out_dot_general":
                kwargs[hook] = select_matmul(kwargs.get(hook), ops.dot_general, quantize)
            super().__init__(*args, **kwargs)
            for name in "query", "key", "value", "out":
                setattr(self, name, view(getattr(self, name), LinearGeneral))
            self.overflowed = nnx.data(None)
            self.ring, self.cache_spec = False, None

    def init_cache(
        self,
        input_shape: Any,
        dtype: Any = jnp.float32,
        *,
        ring: bool = False,
        spec: jax.P | None = None,
    ) -> None:
        """Makes an empty cache for inputs of ``(*batch, length, features)``.

        Args:
            input_shape: ``length`` is how many tokens it holds.
            dtype: What is stored.
            ring: Keep a sliding window of ``length`` tokens.
            spec: How ``[*batch, length, heads, depth]`` lies on the mesh.
        """
        shape = (*input_shape[:-1], self.num_kv_heads, self.head_dim)
        variables = map(nnx.Cache, kv_cache.empty_cache(shape, dtype, spec))
        self.cached_key, self.cached_value, self.cache_index, self.overflowed = variables
        self.ring, self.cache_spec = ring, spec

    @takes_shards
    @extend_signature(nnx.MultiHeadAttention.__call__)
    def __call__(
        self, *inputs: Any, decode: bool | None = None, lengths: Any = None, **options: Any
    ) -> Any:
        """Attends. In decoding, only each row's first ``lengths`` tokens enter the cache."""
        decode = self.decode if decode is None else decode
        if decode and self.cached_key is None:
            raise ValueError("decode is set, but there is no cache. Call init_cache first.")
        check_inputs(inputs, options, decode, lengths)
        # Stock does the projections, and reaches the cache through its attention_fn.
        attend = partial(self._attend, bool(decode), lengths)
        stock = view(self, nnx.MultiHeadAttention, attention_fn=attend)
        return stock(*inputs, decode=None if decode is None else False, **options)

    def variable_specs(self) -> Iterator[tuple[nnx.Variable, jax.P]]:
        """How ``per_shard`` lays out the cache."""
        rank = 0 if self.cached_key is None else self.cached_key.ndim
        return zip(self._cache(), kv_cache.cache_specs(self.cache_spec, rank), strict=False)

    def _cache(self) -> list[Any]:
        return [self.cached_key, self.cached_value, self.cache_index, self.overflowed]

    def _attend(
        self, decode: bool, lengths: Any, query: Any, key: Any, value: Any, **options: Any
    ) -> jax.Array:
        attend, rng = self.attention_fn, options["dropout_rng"]
        options["dropout_rng"] = dropout_key(rng, query, self.broadcast_dropout)
        options["module"] = None if options["module"] is None else self
        if not decode and attend is nnx.dot_product_attention and _skips_blocks(query, options):
            arrays = self.query.promote_dtype((query, key, value), dtype=self.dtype)
            mask = None if options["mask"] is None else jnp.asarray(options["mask"], bool)
            return ops.dot_product_attention(*arrays, mask=mask, is_causal=True)
        if not decode:
            return attend(query, key, value, **options)

        cache, mask = self._cache(), options.pop("mask")
        if isinstance(attend, partial) and attend.func is _WITH_ROPE:
            # Left to itself, it would rotate every new query as the first of its sequence.
            options = attend.keywords | options
            places = options.pop(
                "input_positions", kv_cache.positions(cache[2][...], key.shape[-3])
            )
            query, key = (_rotated(options["rope"], x, places) for x in (query, key))
            attend = nnx.dot_product_attention
            del options["rope"]
        layout = {"ring": self.ring, "spec": self.cache_spec}
        seen = extend(cache, key, value, lengths=lengths, mask=mask, **layout)
        causal = partial(attend, **options | {"is_causal": False})  # the mask sees to that
        return kv_cache.attend_to_cache(causal, query, seen, cache[3][...])


def _skips_blocks(query: jax.Array, options: dict[str, Any]) -> bool:
    """Whether ours is faster, and nothing needs the whole weights."""
    dropping = options["dropout_rate"] > 0 and not options["deterministic"]
    plain = not dropping and options["module"] is None and options["precision"] is None
    return plain and options.get("is_causal", False) and query.ndim <= 4


def _rotated(rope: Any, x: jax.Array, places: jax.Array) -> jax.Array:
    """Flax's ``RoPE`` takes the places of one sequence."""
    rotate = jnp.vectorize(rope, signature="(t,d),(t)->(t,d)")
    return rotate(x.swapaxes(-3, -2), places[..., None, :]).swapaxes(-3, -2)

"""Multi-head attention."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from flax_xla_ops import ops
from flax_xla_ops._core import compat
from flax_xla_ops._core.signatures import extend_signature
from flax_xla_ops._layers.attention import (
    apply_rope,
    check_inputs,
    derive_dropout_key,
    should_run_blockwise,
)
from flax_xla_ops._layers.cache import kv_cache
from flax_xla_ops._layers.linear import select_matmul
from flax_xla_ops.nnx._cache import append_to_variables
from flax_xla_ops.nnx._linear import LinearGeneral
from flax_xla_ops.nnx._stock import view_as
from flax_xla_ops.spmd._shards.per_shard import takes_shards


class MultiHeadAttention(nnx.MultiHeadAttention):
    """Applies multi-head attention, and decodes any number of tokens in one call.

    Each row of the batch has its own position in the cache, which overflows as ``KVCache`` does.

    Args:
        *args: As in ``flax.nnx.MultiHeadAttention``.
        quantize: ``"int8"`` runs the four projections in 8 bits, as in ``ops.einsum``.
        **kwargs: As in ``flax.nnx.MultiHeadAttention``.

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
                setattr(self, name, view_as(getattr(self, name), LinearGeneral))
            self.overflowed = nnx.data(None)
            self.ring, self.cache_spec = False, None

    def init_cache(
        self,
        input_shape: Sequence[int],
        dtype: DTypeLike = jnp.float32,
        *,
        ring: bool = False,
        spec: jax.P | None = None,
    ) -> None:
        """Creates an empty cache for decoding.

        Args:
            input_shape: ``(*batch, length, features)``, where ``length`` is how many tokens the
                cache holds.
            dtype: The dtype of the stored keys and values.
            ring: Whether to keep a sliding window of ``length`` tokens.
            spec: The sharding of the ``[*batch, length, heads, depth]`` keys and values.
        """
        shape = (*input_shape[:-1], self.num_kv_heads, self.head_dim)
        variables = map(nnx.Cache, kv_cache.init_state(shape, dtype, spec))
        self.cached_key, self.cached_value, self.cache_index, self.overflowed = variables
        self.ring, self.cache_spec = ring, spec

    @takes_shards
    @extend_signature(nnx.MultiHeadAttention.__call__)
    def __call__(
        self,
        *inputs: Any,
        decode: bool | None = None,
        lengths: ArrayLike | None = None,
        **options: Any,
    ) -> jax.Array:
        """Returns the attention's output for stock's arguments.

        When decoding, only the first ``lengths`` tokens of each row are appended to the cache. The
        default is all.
        """
        decode = self.decode if decode is None else decode
        if decode and self.cached_key is None:
            raise ValueError("decode is set, but there is no cache. Call init_cache first.")
        check_inputs(inputs, options, decode, lengths)
        # Stock does the projections, and reaches the cache through its attention_fn.
        attend = partial(self._attend, bool(decode), lengths)
        stock = view_as(self, nnx.MultiHeadAttention, attention_fn=attend)
        return stock(*inputs, decode=None if decode is None else False, **options)

    def variable_specs(self) -> Iterator[tuple[nnx.Variable, jax.P]]:
        """Yields each cache variable with its spec, if ``init_cache`` was given one."""
        rank = 0 if self.cached_key is None else self.cached_key.ndim
        specs = kv_cache.make_specs(self.cache_spec, rank)
        return zip(self._cache_variables(), specs, strict=False)

    def _cache_variables(self) -> list[Any]:
        return [self.cached_key, self.cached_value, self.cache_index, self.overflowed]

    def _attend(
        self,
        decode: bool,
        lengths: ArrayLike | None,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        **options: Any,
    ) -> jax.Array:
        """Stands in for ``attention_fn`` in stock's call."""
        options["dropout_rng"] = derive_dropout_key(
            options["dropout_rng"], query, self.broadcast_dropout
        )
        if options["module"] is not None:
            options["module"] = self  # so that weights are sown here, and not on the view
        if decode:
            return self._decode(query, key, value, lengths, options)
        if self.attention_fn is nnx.dot_product_attention and should_run_blockwise(query, options):
            query, key, value = self.query.promote_dtype((query, key, value), dtype=self.dtype)
            mask = None if options["mask"] is None else jnp.asarray(options["mask"], bool)
            return ops.dot_product_attention(query, key, value, mask=mask, is_causal=True)
        return self.attention_fn(query, key, value, **options)

    def _decode(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        lengths: ArrayLike | None,
        options: dict[str, Any],
    ) -> jax.Array:
        """Appends the new keys and values to the cache, and attends to it."""
        variables = self._cache_variables()
        _, _, position, overflowed = variables
        attention_fn, mask = self.attention_fn, options.pop("mask")
        if isinstance(attention_fn, partial) and compat.is_rope_attention(attention_fn.func):
            # Stock would rotate every new query as if it were the first of its sequence.
            options = attention_fn.keywords | options
            default_positions = kv_cache.make_positions(position[...], key.shape[-3])
            positions = options.pop("input_positions", default_positions)
            rope = options.pop("rope")
            query, key = apply_rope(rope, query, positions), apply_rope(rope, key, positions)
            attention_fn = nnx.dot_product_attention
        inputs = append_to_variables(
            variables, key, value, lengths=lengths, mask=mask, ring=self.ring, spec=self.cache_spec
        )
        options["is_causal"] = False  # the cache's mask is already causal
        return kv_cache.attend_to_cache(
            partial(attention_fn, **options), query, inputs, overflowed[...]
        )

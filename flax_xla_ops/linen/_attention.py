"""Multi-head attention, under each of Linen's names for it."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, fields
from functools import partial
from typing import Any

import jax
from flax import linen
from jax.typing import ArrayLike

from flax_xla_ops import ops
from flax_xla_ops._core.signatures import extend_signature
from flax_xla_ops._layers.attention import check_inputs, derive_dropout_key
from flax_xla_ops._layers.cache import kv_cache
from flax_xla_ops.linen._cache import init_variables, read_variables, write_variables
from flax_xla_ops.linen._lifting import takes_shards
from flax_xla_ops.linen._stock import call_with_upcast_bias, set_default_hooks

_Stock = linen.MultiHeadDotProductAttention
_CACHE_NAMES = ("cached_key", "cached_value", "cache_index", "overflowed")  # as in CacheState


class MultiHeadDotProductAttention(linen.MultiHeadDotProductAttention):
    """Applies multi-head attention, and decodes any number of tokens in one call.

    As in stock, the first call with ``decode`` creates a cache as long as its input. Each row of
    the batch has its own position in the cache, which overflows as ``KVCache`` does. The other
    attributes are as in ``flax.linen.MultiHeadDotProductAttention``.

    Attributes:
        ring: Whether to keep a sliding window as long as the cache.
        cache_spec: The sharding of the ``[*batch, length, heads, depth]`` keys and values.
        quantize: ``"int8"`` runs the four projections in 8 bits, as in ``ops.einsum``.

    Examples:
        >>> from flax_xla_ops import linen
        >>> attend = linen.MultiHeadDotProductAttention(2, decode=True)
        >>> variables = attend.init(jax.random.key(0), jnp.ones((2, 16, 8)))
        >>> prompts, lengths = jnp.ones((2, 5, 8)), jnp.array([5, 3])
        >>> y, updates = attend.apply(variables, prompts, lengths=lengths, mutable="cache")
        >>> print(updates["cache"]["cache_index"])
        [5 3]
    """

    _: KW_ONLY
    ring: bool = False
    cache_spec: jax.P | None = None
    quantize: str | None = None

    def __post_init__(self) -> None:
        set_default_hooks(self, qkv_dot_general=ops.dot_general, out_dot_general=ops.dot_general)
        super().__post_init__()

    @linen.nowrap
    @takes_shards
    @extend_signature(_Stock.__call__)
    def __call__(self, *inputs: Any, lengths: ArrayLike | None = None, **options: Any) -> jax.Array:
        """Returns the attention's output for stock's arguments.

        When decoding, only the first ``lengths`` tokens of each row are appended to the cache. The
        default is all.
        """
        check_inputs(inputs, options, self.decode, lengths)
        with linen.intercept_methods(_upcast_projection_bias):
            return self._call_stock(inputs, lengths, options)

    @linen.nowrap
    def _call_stock(
        self, inputs: Sequence[jax.Array], lengths: ArrayLike | None, options: dict[str, Any]
    ) -> jax.Array:
        if not self.decode and not jax.sharding.get_abstract_mesh().manual_axes:
            return _Stock.__call__(self, *inputs, **options)

        # Stock does the projections. It passes its attention_fn only the options that the
        # function's signature names, so the stand-in needs those names, and mask
        # (test_linen_attention_filters_options_by_signature).
        attend = partial(self._attend, lengths)
        names = dict.fromkeys([*inspect.signature(self.attention_fn).parameters, "mask"])
        attend.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
            [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
        )
        # See test_linen_module_shares_the_scope_that_is_its_parent.
        config = {field.name: getattr(self, field.name) for field in fields(_Stock)}
        config |= {"decode": False, "attention_fn": attend, "parent": self.scope, "name": None}
        return _Stock(**config)(*inputs, **options)

    @linen.nowrap
    def variable_specs(self) -> dict[str, jax.P]:
        """Returns the spec of each cache variable by name, if the layer has a ``cache_spec``."""
        keys: Any = self.get_variable("cache", "cached_key")
        specs = [] if keys is None else kv_cache.make_specs(self.cache_spec, keys.ndim)
        return dict(zip(_CACHE_NAMES, specs, strict=False))

    @linen.nowrap
    def _attend(
        self,
        lengths: ArrayLike | None,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        **options: Any,
    ) -> jax.Array:
        """Stands in for ``attention_fn`` in stock's call."""
        if "dropout_rng" in options:
            rng = options["dropout_rng"]
            options["dropout_rng"] = derive_dropout_key(rng, query, self.broadcast_dropout)
        if not self.decode:
            return self.attention_fn(query, key, value, **options)
        if not self.has_variable("cache", "cached_key"):
            # As in stock, the call that creates the cache does not use it.
            init = partial(kv_cache.init_state, key.shape, key.dtype, self.cache_spec)
            init_variables(self, _CACHE_NAMES, init)
            return self.attention_fn(query, key, value, **options)

        state, mask = kv_cache.CacheState(*read_variables(self, _CACHE_NAMES)), options.pop("mask")
        state, inputs = kv_cache.append_to_cache(
            state, key, value, lengths=lengths, ring=self.ring, spec=self.cache_spec, mask=mask
        )
        write_variables(self, _CACHE_NAMES, state)
        attention_fn = partial(self.attention_fn, **options)
        return kv_cache.attend_to_cache(attention_fn, query, inputs, state.overflowed)


class MultiHeadAttention(MultiHeadDotProductAttention, linen.MultiHeadAttention):
    """Applies multi-head attention. It is an alias of ``MultiHeadDotProductAttention``.

    Its other attributes are as in ``flax.linen.MultiHeadAttention``.

    Attributes:
        ring: Whether to keep a sliding window as long as the cache.
        cache_spec: The sharding of the ``[*batch, length, heads, depth]`` keys and values.
        quantize: ``"int8"`` runs the four projections in 8 bits, as in ``ops.einsum``.

    Examples:
        >>> from flax_xla_ops import linen
        >>> attend = linen.MultiHeadAttention(num_heads=2)
        >>> y, variables = attend.init_with_output(jax.random.key(0), jnp.ones((2, 5, 8)))
        >>> y.shape
        (2, 5, 8)
    """


class SelfAttention(MultiHeadDotProductAttention):
    """Applies ``MultiHeadDotProductAttention`` with one input as queries, keys and values.

    Its other attributes are as in ``flax.linen.SelfAttention``, which Flax is deprecating.

    Attributes:
        ring: Whether to keep a sliding window as long as the cache.
        cache_spec: The sharding of the ``[*batch, length, heads, depth]`` keys and values.
        quantize: ``"int8"`` runs the four projections in 8 bits, as in ``ops.einsum``.

    Examples:
        >>> from flax_xla_ops import linen
        >>> attend = linen.SelfAttention(num_heads=2)
        >>> y, variables = attend.init_with_output(jax.random.key(0), jnp.ones((2, 5, 8)))
        >>> y.shape
        (2, 5, 8)
    """

    @linen.nowrap
    def __call__(  # type: ignore[override]
        self,
        inputs_q: jax.Array,
        mask: jax.Array | None = None,
        deterministic: bool | None = None,
        dropout_rng: jax.Array | None = None,
        sow_weights: bool = False,
        *,
        lengths: ArrayLike | None = None,
    ) -> jax.Array:
        """Returns the attention of ``inputs_q`` to itself. The base class describes the options."""
        options = {"mask": mask, "deterministic": deterministic, "dropout_rng": dropout_rng}
        return super().__call__(inputs_q, **options, sow_weights=sow_weights, lengths=lengths)


def _upcast_projection_bias(
    call: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    context: linen.module.InterceptorContext,
) -> Any:
    """Intercepts the stock ``DenseGeneral`` layers that stock attention creates for itself."""
    layer = context.module
    if type(layer) is not linen.DenseGeneral or layer.dot_general is None:
        return call(*args, **kwargs)
    return call_with_upcast_bias(layer, "dot_general", partial(call, **kwargs), *args)

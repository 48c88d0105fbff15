"""A transformer block, tensor-parallel between ``full_to_shard`` and ``shard_to_full``."""

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from flax_xla_ops import nnx, ops, spmd
from flax_xla_ops.models._partitioning import MODEL, nontrivial_axes, shard_batch

NORM_EPSILON = 1e-5


def scaled_normal_init(width: int, gain: float = 1.0) -> nnx.Initializer:
    """Returns GPT-2's initialiser, with its 0.02 at width 768 rescaled to ``width``.

    Without the rescaling, a model of small width stalls in training.
    """
    return nnx.initializers.normal(gain * 0.02 * (768 / width) ** 0.5)


class Branch(nnx.Module):
    """Computes ``down(mix(up(x))) + bias``, with the hidden features split over ``model``.

    ``up`` is split by columns and ``down`` by rows, so one all-reduce sums the devices' results.
    """

    mix: Callable[..., jax.Array]

    def __init__(
        self,
        width: int,
        up_features: int,
        mixed_features: int,
        gain: float,
        layers: ModuleType,
        **options: Any,
    ) -> None:
        up_init, down_init = scaled_normal_init(width), scaled_normal_init(width, gain)
        self.up = layers.Linear(width, up_features, kernel_init=up_init, **options)
        self.down = layers.Linear(
            mixed_features, width, kernel_init=down_init, use_bias=False, **options
        )
        self.bias = nnx.Param(jnp.zeros(width, jnp.float32))  # added once, after the sum
        self.uses_shards = layers is nnx  # on stock layers, XLA alone partitions the branch

    def variable_specs(self) -> Iterator[tuple[nnx.Variable, jax.P]]:
        """Yields each tensor-parallel parameter with the spec by which ``per_shard`` shards it."""
        yield self.up.kernel, jax.P(None, MODEL)
        yield self.up.bias, jax.P(MODEL)
        yield self.down.kernel, jax.P(MODEL, None)

    def __call__(self, x: jax.Array, *args: Any) -> jax.Array:
        if not (self.uses_shards and nontrivial_axes(jax.sharding.get_abstract_mesh(), MODEL)):
            return self._apply_without_bias(x, *args) + self.bias[...]
        # Only this axis becomes manual, so XLA goes on splitting the batch.
        replicated = spmd.full_to_shard(x, jax.P(), axis_names=[MODEL])
        partial_sums = spmd.per_shard(self._apply_without_bias)(replicated, *args)
        return spmd.shard_to_full(spmd.all_reduce(partial_sums, MODEL), jax.P()) + self.bias[...]

    def _apply_without_bias(self, x: jax.Array, *args: Any) -> jax.Array:
        return self.down(self.mix(shard_batch(self.up(x), None, MODEL), *args))


class Attention(Branch):
    """Applies causal self-attention. ``up``'s columns are grouped by head, so no head is split."""

    def __init__(self, width: int, heads: int, **options: Any) -> None:
        super().__init__(width, 3 * width, width, **options)
        self.head_width = width // heads

    def mix(self, x: jax.Array, cache: nnx.KVCache | None, lengths: jax.Array | None) -> jax.Array:
        batch, tokens, _ = x.shape
        query, key, value = jnp.split(x.reshape(batch, tokens, -1, 3 * self.head_width), 3, -1)
        if cache is None:
            library = ops if self.uses_shards else jax.nn
            y = library.dot_product_attention(query, key, value, is_causal=True)
        else:
            y = cache.attend(query, key, value, lengths, attention_fn=ops.dot_product_attention)
        return y.reshape(batch, tokens, -1)


class MLP(Branch):
    """Applies two linear layers with a GELU between them, at four times the width."""

    def __init__(self, width: int, *, layers: ModuleType, **options: Any) -> None:
        super().__init__(width, 4 * width, 4 * width, layers=layers, **options)
        self.mix = layers.gelu


class Block(nnx.Module):
    """Adds attention and an MLP, each normalised first, to a float32 residual stream."""

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        gain: float,
        quantize: str | None,
        layers: ModuleType,
        **options: Any,
    ) -> None:
        linear_options = options | ({"quantize": quantize} if quantize else {})
        self.attention_norm = layers.LayerNorm(width, epsilon=NORM_EPSILON, **options)
        self.attention = Attention(width, heads, gain=gain, layers=layers, **linear_options)
        self.mlp_norm = layers.LayerNorm(width, epsilon=NORM_EPSILON, **options)
        self.mlp = MLP(width, gain=gain, layers=layers, **linear_options)

    def __call__(
        self,
        x: jax.Array,
        dropout: Callable[[jax.Array], jax.Array] = lambda y: y,
        cache: nnx.KVCache | None = None,
        lengths: jax.Array | None = None,
    ) -> jax.Array:
        """Returns the new ``x``, and appends each row's first ``lengths`` tokens to ``cache``."""
        x = shard_batch(x + dropout(self.attention(self.attention_norm(x), cache, lengths)))
        return shard_batch(x + dropout(self.mlp(self.mlp_norm(x))))

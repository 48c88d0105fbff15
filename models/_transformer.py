"""A transformer block, tensor-parallel between ``full_to_shard`` and ``shard_to_full``."""

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from flax_xla_ops import nnx, ops, spmd
from flax_xla_ops.models._partitioning import MODEL, shard_batch, sharded_axes

NORM_EPSILON = 1e-5


def initializer(width: int, gain: float = 1.0) -> nnx.Initializer:
    """GPT-2's 0.02 at its width of 768, scaled to others. Unscaled, a narrow model stalls."""
    return nnx.initializers.normal(gain * 0.02 * (768 / width) ** 0.5)


class Branch(nnx.Module):
    """``down(mix(up(x))) + bias``, where each device along ``model`` holds some of the middle.

    ``up`` is split by columns and ``down`` by rows, so one all-reduce joins the devices' results.
    """

    mix: Callable[..., jax.Array]

    def __init__(
        self, width: int, raised: int, mixed: int, gain: float, layers: ModuleType, **shared: Any
    ) -> None:
        up, down = initializer(width), initializer(width, gain)
        self.up = layers.Linear(width, raised, kernel_init=up, **shared)
        self.down = layers.Linear(mixed, width, kernel_init=down, use_bias=False, **shared)
        self.bias = nnx.Param(jnp.zeros(width, jnp.float32))  # added once, after the sum
        self.by_hand = layers is nnx

    def variable_specs(self) -> Iterator[tuple[nnx.Variable, jax.P]]:
        """Which part of each parameter ``per_shard`` gives a device."""
        yield self.up.kernel, jax.P(None, MODEL)
        yield self.up.bias, jax.P(MODEL)
        yield self.down.kernel, jax.P(MODEL, None)

    def __call__(self, x: jax.Array, *args: Any) -> jax.Array:
        if not (self.by_hand and sharded_axes(jax.sharding.get_abstract_mesh(), MODEL)):
            return self._share(x, *args) + self.bias[...]
        # Only this axis becomes manual, so XLA goes on splitting the batch.
        copies = spmd.full_to_shard(x, jax.P(), axis_names=[MODEL])
        shares = spmd.per_shard(self._share)(copies, *args)
        return spmd.shard_to_full(spmd.all_reduce(shares, MODEL), jax.P()) + self.bias[...]

    def _share(self, x: jax.Array, *args: Any) -> jax.Array:
        return self.down(self.mix(shard_batch(self.up(x), None, MODEL), *args))


class Attention(Branch):
    """Causal self-attention. ``up``'s columns run head by head, so devices get whole heads."""

    def __init__(self, width: int, heads: int, **options: Any) -> None:
        super().__init__(width, 3 * width, width, **options)
        self.head_width = width // heads

    def mix(self, x: jax.Array, cache: nnx.KVCache | None, lengths: Any) -> jax.Array:
        batch, tokens, _ = x.shape
        query, key, value = jnp.split(x.reshape(batch, tokens, -1, 3 * self.head_width), 3, -1)
        if cache is None:
            y = (ops if self.by_hand else jax.nn).dot_product_attention(
                query, key, value, is_causal=True
            )
        else:
            y = cache.attend(query, key, value, lengths, attention_fn=ops.dot_product_attention)
        return y.reshape(batch, tokens, -1)


class MLP(Branch):
    """Two linear layers around a GELU four times as wide."""

    def __init__(self, width: int, *, layers: ModuleType, **options: Any) -> None:
        super().__init__(width, 4 * width, 4 * width, layers=layers, **options)
        self.mix = layers.gelu


class Block(nnx.Module):
    """Attention and an MLP, each normalised first and added to a float32 residual stream."""

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        gain: float,
        quantize: str | None,
        layers: ModuleType,
        **shared: Any,
    ) -> None:
        linear = shared | ({"quantize": quantize} if quantize else {})
        self.attention_norm = layers.LayerNorm(width, epsilon=NORM_EPSILON, **shared)
        self.attention = Attention(width, heads, gain=gain, layers=layers, **linear)
        self.mlp_norm = layers.LayerNorm(width, epsilon=NORM_EPSILON, **shared)
        self.mlp = MLP(width, gain=gain, layers=layers, **linear)

    def __call__(
        self,
        x: jax.Array,
        dropout: Callable[[jax.Array], jax.Array] = lambda y: y,
        cache: nnx.KVCache | None = None,
        lengths: jax.Array | None = None,
    ) -> jax.Array:
        """Each row's first ``lengths`` tokens enter the ``cache``, if there is one."""
        x = shard_batch(x + dropout(self.attention(self.attention_norm(x), cache, lengths)))
        return shard_batch(x + dropout(self.mlp(self.mlp_norm(x))))

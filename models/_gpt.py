"""GPT-2's architecture: data parallel, fully sharded, tensor-parallel or a pipeline."""

import math
from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AbstractMesh
from jax.typing import DTypeLike

from flax_xla_ops import nnx, ops, spmd
from flax_xla_ops.models._blocks import ExampleDropout
from flax_xla_ops.models._partitioning import (
    DATA,
    FSDP,
    MODEL,
    STAGE,
    even_spec,
    mesh_axis_size,
    select_mesh,
    shard_batch,
    sharded_axes,
)
from flax_xla_ops.models._transformer import NORM_EPSILON, Block, initializer


class GPT(nnx.Module):
    """Gives the next token's logits at each place of ``[batch, tokens]``.

    The blocks' parameters are stacked along a first dimension, which ``stage`` splits.

    Args:
        vocabulary: How many tokens there are.
        context: The longest sequence.
        width: The features of each token.
        depth: How many blocks.
        heads: How many attention heads.
        microbatches: How many parts a pipeline cuts the batch into. The default is up to four
            for each stage.
        remat: Recompute each block in the backward pass, to save memory.
        quantize: ``"int8"`` runs the blocks' linear layers on 8-bit integers.
        dropout: The share of the embeddings and of each branch's output that training drops.
        dtype: What the products compute in. Parameters and logits are float32.
        layers: Where layers come from: our ``nnx``, or ``flax.nnx``.
        rngs: Draws the initial parameters and the dropout masks.
    """

    mesh_axes: tuple[str, ...] = (DATA, FSDP, MODEL, STAGE)

    def __init__(
        self,
        vocabulary: int,
        context: int,
        *,
        width: int = 64,
        depth: int = 4,
        heads: int = 4,
        microbatches: int | None = None,
        remat: bool = False,
        quantize: str | None = None,
        dropout: float = 0.0,
        dtype: DTypeLike | None = None,
        layers: ModuleType = nnx,
        rngs: nnx.Rngs,
    ) -> None:
        if min(width, depth, heads) < 1 or width % heads:
            raise ValueError(
                f"width is {width}, depth {depth} and heads {heads}. Pass positive numbers, with "
                "a width that is a multiple of the heads."
            )
        if quantize and layers is not nnx:
            raise ValueError(f"quantize is {quantize!r}, which stock layers lack. Use ours.")
        self.vocabulary, self.context, self.dtype = vocabulary, context, dtype
        self.width, self.depth, self.heads = width, depth, heads
        self.microbatches, self.remat, self.by_hand = microbatches, remat, layers is nnx

        def block(key: jax.Array) -> Block:
            gain = (2 * depth) ** -0.5  # keeps the sum of all branches at one branch's scale
            return Block(
                width,
                heads,
                gain=gain,
                quantize=quantize,
                dtype=dtype,
                layers=layers,
                rngs=nnx.Rngs(key),
            )

        small = initializer(width)
        self.tokens = layers.Embed(vocabulary, width, embedding_init=small, rngs=rngs)
        self.positions = layers.Embed(context, width, embedding_init=small, rngs=rngs)
        self.blocks = jax.vmap(block)(jax.random.split(rngs.params(), depth))
        self.norm = layers.LayerNorm(width, epsilon=NORM_EPSILON, dtype=dtype, rngs=rngs)
        self.dropout = ExampleDropout(dropout, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        return self.logits(self.features(tokens))

    def features(self, tokens: jax.Array) -> jax.Array:
        """The final hidden states, ``[batch, tokens, width]``."""
        mesh = self.checked_mesh()
        if tokens.ndim != 2 or tokens.shape[1] > self.context:
            raise ValueError(
                f"tokens has shape {tokens.shape}. Pass [batch, tokens], with no more tokens than "
                f"the context of {self.context}."
            )
        x = self.dropout(self.embed(tokens, jnp.arange(tokens.shape[1])))

        # A pipeline's layers are pure, so dropout's keys and the examples' places travel along.
        keys = jax.random.split(self.dropout.rngs(), self.depth) if self.dropout.is_on else None
        stack, carry = (self.blocks, keys), (x, jnp.arange(len(x)))
        step: Any = partial(_through_block, self.dropout.rate)
        if self.remat:
            step = jax.checkpoint(step, prevent_cse=False)
        if self.by_hand and sharded_axes(mesh, STAGE):
            parts = self._microbatches(len(x), mesh)
            x, _ = spmd.pipeline(step, stack, carry, axis_name=STAGE, microbatches=parts)
        else:
            (x, _), _ = jax.lax.scan(lambda carry, layer: (step(layer, carry), None), carry, stack)
        return self.norm(x)

    def embed(self, tokens: jax.Array, positions: jax.Array) -> jax.Array:
        """What enters the first block."""
        places = spmd.shard(self.positions, jax.P())
        return shard_batch(self._gathered_tokens()(tokens) + places(positions))

    def logits(self, features: jax.Array) -> jax.Array:
        """Scores hidden states against the tokens' own embeddings."""
        table = self._gathered_tokens().embedding[...].astype(features.dtype)
        return jnp.einsum("...w,vw->...v", features, table, preferred_element_type=jnp.float32)

    def total_loss(self, tokens: jax.Array, targets: jax.Array) -> jax.Array:
        """The cross-entropy, summed over the ``targets`` that are not negative.

        On our layers the logits are never whole in memory.
        """
        features = self.features(tokens)
        if not self.by_hand:
            losses = optax.softmax_cross_entropy_with_integer_labels(self.logits(features), targets)
            return losses.sum(where=targets >= 0)
        table = self._gathered_tokens().embedding[...]
        return ops.linear_cross_entropy(features, table.T, targets, reduction="sum")

    def variable_specs(self) -> Iterator[tuple[nnx.Variable, jax.P]]:
        """How ``param_specs`` lays the parameters out."""
        branches = (self.blocks.attention, self.blocks.mlp)
        split = {id(param): spec for each in branches for param, spec in each.variable_specs()}
        for _, param in nnx.to_flat_state(nnx.state(self.blocks)):
            yield param, jax.P(STAGE, *split.get(id(param), ()))
        yield self.tokens.embedding, jax.P(MODEL)  # so the logits are split, and never summed
        for param in self.positions.embedding, self.norm.scale, self.norm.bias:
            yield param, jax.P()

    def checked_mesh(self) -> AbstractMesh:
        """The mesh in force. Raises if this model does not fit it."""
        mesh = select_mesh(self)
        for axis, count, what in (MODEL, self.heads, "heads"), (STAGE, self.depth, "layers"):
            if count % mesh_axis_size(mesh, axis):
                raise ValueError(
                    f"The GPT has {count} {what}, which {axis}={mesh_axis_size(mesh, axis)} devices cannot "
                    f"share evenly. Give that axis a size that divides {count}."
                )
        return mesh

    def _gathered_tokens(self) -> nnx.Embed:
        """Whole along ``fsdp``. Left to choose, XLA would gather the batch instead."""
        mesh = jax.sharding.get_abstract_mesh()
        return spmd.shard(self.tokens, even_spec(mesh, self.tokens.embedding.shape, [MODEL]))

    def _microbatches(self, batch: int, mesh: AbstractMesh) -> int:
        if self.microbatches is not None:
            return self.microbatches
        rows = batch // math.gcd(
            batch, mesh_axis_size(mesh, DATA, FSDP)
        )  # so each still splits evenly
        return max(
            parts for parts in range(1, 4 * mesh_axis_size(mesh, STAGE) + 1) if rows % parts == 0
        )


def _through_block(
    rate: float, layer: tuple[Block, jax.Array | None], carry: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (block, key), (x, places) = layer, carry
    if key is None:
        return block(x), places
    return block(x, partial(ExampleDropout(rate, rngs=nnx.Rngs(key)), places=places)), places

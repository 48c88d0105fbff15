"""GPT-2's architecture: data-parallel, fully sharded, tensor-parallel or pipelined."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AbstractMesh
from jax.typing import DTypeLike

from flax_xla_ops import nnx, ops, spmd
from flax_xla_ops._core.shapes import largest_divisor
from flax_xla_ops.models._blocks import ExampleDropout
from flax_xla_ops.models._partitioning import (
    DATA,
    FSDP,
    MODEL,
    STAGE,
    get_mesh_for,
    make_even_spec,
    mesh_axis_size,
    nontrivial_axes,
    shard_batch,
)
from flax_xla_ops.models._transformer import NORM_EPSILON, Block, scaled_normal_init

_Carry = tuple[jax.Array, jax.Array]
"""The hidden states, and each example's index in the full batch."""


class GPT(nnx.Module):
    """Predicts the next token at each position, with GPT-2's architecture.

    The blocks' parameters are stacked along a first dimension, which ``stage`` splits.

    Args:
        vocabulary: The number of distinct tokens.
        context: The length of the longest sequence.
        width: The number of features for each token.
        depth: The number of blocks.
        heads: The number of attention heads.
        microbatches: The number of microbatches that a pipeline splits the batch into. The default
            is up to four for each stage.
        remat: Whether to recompute each block in the backward pass, to save memory.
        quantize: ``"int8"`` runs the blocks' linear layers on 8-bit integers.
        dropout: The fraction of the embeddings and of each branch's output that training drops.
        dtype: The dtype that the matmuls compute in. Parameters and logits are float32.
        layers: The module that supplies the layers: our ``nnx``, or ``flax.nnx``.
        rngs: Draws the initial parameters and the dropout masks.

    Examples:
        >>> from flax_xla_ops.models import GPT
        >>> model = nnx.eval_shape(lambda: GPT(256, 32, rngs=nnx.Rngs(0)))
        >>> nnx.eval_shape(GPT.__call__, model, jnp.zeros((2, 5), "int32")).shape
        (2, 5, 256)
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
        self.microbatches, self.remat = microbatches, remat
        self.uses_shards = layers is nnx  # on stock layers, XLA alone partitions the model

        def make_block(key: jax.Array) -> Block:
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

        init = scaled_normal_init(width)
        self.tokens = layers.Embed(vocabulary, width, embedding_init=init, rngs=rngs)
        self.positions = layers.Embed(context, width, embedding_init=init, rngs=rngs)
        self.blocks = jax.vmap(make_block)(jax.random.split(rngs.params(), depth))
        self.norm = layers.LayerNorm(width, epsilon=NORM_EPSILON, dtype=dtype, rngs=rngs)
        self.dropout = ExampleDropout(dropout, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """Maps ids, ``[batch, tokens]``, to float32 logits, ``[batch, tokens, vocabulary]``."""
        return self.logits(self.features(tokens))

    def features(self, tokens: jax.Array) -> jax.Array:
        """Maps ids, ``[batch, tokens]``, to final hidden states, ``[batch, tokens, width]``."""
        mesh = self.checked_mesh()
        if tokens.ndim != 2 or tokens.shape[1] > self.context:
            raise ValueError(
                f"tokens has shape {tokens.shape}. Pass [batch, tokens], with no more tokens than "
                f"the context of {self.context}."
            )
        x = self.dropout(self.embed(tokens, jnp.arange(tokens.shape[1])))

        # A pipeline's layers are pure, so they take dropout's keys and the examples' indices.
        keys = jax.random.split(self.dropout.rngs(), self.depth) if self.dropout.is_on else None
        stack, carry = (self.blocks, keys), (x, jnp.arange(len(x)))
        step: Callable[..., _Carry] = partial(_apply_block, self.dropout.rate)
        if self.remat:
            step = jax.checkpoint(step, prevent_cse=False)
        if self.uses_shards and nontrivial_axes(mesh, STAGE):
            count = self._count_microbatches(len(x), mesh)
            x, _ = spmd.pipeline(step, stack, carry, axis_name=STAGE, microbatches=count)
        else:
            (x, _), _ = jax.lax.scan(lambda carry, layer: (step(layer, carry), None), carry, stack)
        return self.norm(x)

    def embed(self, tokens: jax.Array, positions: jax.Array) -> jax.Array:
        """Returns the sum of the embeddings of ``tokens`` and of their ``positions``."""
        embed_positions = spmd.shard(self.positions, jax.P())
        return shard_batch(self._gather_embedding()(tokens) + embed_positions(positions))

    def logits(self, features: jax.Array) -> jax.Array:
        """Returns float32 logits for hidden states, using the tied token embeddings."""
        table = self._gather_embedding().embedding[...].astype(features.dtype)
        return jnp.einsum("...w,vw->...v", features, table, preferred_element_type=jnp.float32)

    def total_loss(self, tokens: jax.Array, targets: jax.Array) -> jax.Array:
        """Returns the cross-entropy, summed over the batch.

        On our layers, the full logits are never in memory.

        Args:
            tokens: The input ids, ``[batch, tokens]``.
            targets: The id to predict at each position. A negative one is ignored.

        Returns:
            A scalar.
        """
        features = self.features(tokens)
        if not self.uses_shards:
            losses = optax.softmax_cross_entropy_with_integer_labels(self.logits(features), targets)
            return losses.sum(where=targets >= 0)
        table = self._gather_embedding().embedding[...]
        return ops.linear_cross_entropy(features, table.T, targets, reduction="sum")

    def variable_specs(self) -> Iterator[tuple[nnx.Variable, jax.P]]:
        """Yields each parameter with the spec that ``param_specs`` starts from."""
        branches = (self.blocks.attention, self.blocks.mlp)
        specs = {id(param): spec for branch in branches for param, spec in branch.variable_specs()}
        for _, param in nnx.to_flat_state(nnx.state(self.blocks)):
            yield param, jax.P(STAGE, *specs.get(id(param), ()))
        yield self.tokens.embedding, jax.P(MODEL)  # so the logits are split, and never summed
        for param in self.positions.embedding, self.norm.scale, self.norm.bias:
            yield param, jax.P()

    def checked_mesh(self) -> AbstractMesh:
        """Returns the current mesh, or raises ``ValueError`` if this model cannot run on it."""
        mesh = get_mesh_for(self)
        for axis, count, noun in (MODEL, self.heads, "heads"), (STAGE, self.depth, "layers"):
            if count % (size := mesh_axis_size(mesh, axis)):
                raise ValueError(
                    f"The GPT has {count} {noun}, which {axis}={size} devices cannot "
                    f"share evenly. Give that axis a size that divides {count}."
                )
        return mesh

    def _gather_embedding(self) -> nnx.Embed:
        """Gathers the token embeddings over ``fsdp``. Otherwise XLA would gather the batch."""
        mesh = jax.sharding.get_abstract_mesh()
        return spmd.shard(self.tokens, make_even_spec(mesh, self.tokens.embedding.shape, [MODEL]))

    def _count_microbatches(self, batch: int, mesh: AbstractMesh) -> int:
        if self.microbatches is not None:
            return self.microbatches
        # A divisor of the local batch, so that each microbatch still splits evenly over devices.
        local_batch = batch // math.gcd(batch, mesh_axis_size(mesh, DATA, FSDP))
        return largest_divisor(local_batch, limit=4 * mesh_axis_size(mesh, STAGE))


def _apply_block(
    dropout_rate: float, layer: tuple[Block, jax.Array | None], carry: _Carry
) -> _Carry:
    (block, key), (x, indices) = layer, carry
    if key is None:
        return block(x), indices
    dropout = ExampleDropout(dropout_rate, rngs=nnx.Rngs(key))
    return block(x, partial(dropout, indices=indices)), indices

"""``generate``, which continues prompts with a GPT and a key-value cache."""

from collections.abc import Sequence
from functools import partial
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np

from flax_xla_ops import nnx, spmd
from flax_xla_ops.models._gpt import GPT
from flax_xla_ops.models._partitioning import MODEL, batch_axes, make_even_spec

_Carry = tuple[list[nnx.KVCache], jax.Array]
"""Each block's cache, and each row's latest token."""


def generate(
    model: GPT,
    prompts: Sequence[Sequence[int]],
    steps: int,
    *,
    temperature: float = 0.0,
    seed: int = 0,
) -> list[list[int]]:
    """Continues each prompt by ``steps`` tokens, on the current mesh and without dropout.

    Args:
        model: The language model, which is not modified.
        prompts: A list of token ids for each prompt. Their lengths may differ.
        steps: The number of tokens to add to each prompt.
        temperature: Divides the logits before sampling. 0 takes the likeliest token.
        seed: The random seed for sampling.

    Returns:
        The ``steps`` new token ids for each prompt.

    Raises:
        ValueError: If a prompt and its continuation would not fit the model's context.

    Examples:
        >>> from flax_xla_ops.models import GPT, generate
        >>> model = jax.jit(lambda: GPT(16, 8, width=4, depth=1, heads=1, rngs=nnx.Rngs(0)))()
        >>> [len(ids) for ids in generate(model, [[1, 2, 3], [4]], steps=5)]
        [5, 5]
    """
    _check_arguments(model, prompts, steps, temperature)
    if steps == 0 or len(prompts) == 0:
        return [[] for _ in prompts]
    lengths = np.array([len(prompt) for prompt in prompts], np.int32)
    padded = np.zeros((len(prompts), lengths.max()), np.int32)
    for row, prompt in zip(padded, prompts, strict=True):
        row[: len(prompt)] = prompt
    return _prefill_and_decode(model, padded, lengths, steps, temperature or None, seed).tolist()


@partial(jax.jit, static_argnames="steps")
def _prefill_and_decode(
    model: GPT,
    prompts: jax.Array,
    lengths: jax.Array,
    steps: int,
    temperature: jax.Array | None,
    seed: jax.Array,
) -> jax.Array:
    # Unstacked once, or every step would copy each block's parameters out of the stack.
    blocks = [jax.tree.map(itemgetter(i), model.blocks) for i in range(model.depth)]
    caches = [_init_cache(model, len(prompts), prompts.shape[1] + steps) for _ in blocks]

    def forward(
        caches: list[nnx.KVCache], tokens: jax.Array, lengths: jax.Array | None
    ) -> jax.Array:
        x = model.embed(tokens, caches[0].position[...][:, None] + jnp.arange(tokens.shape[1]))
        for block, cache in zip(blocks, caches, strict=True):
            x = block(x, cache=cache, lengths=lengths)
        return x

    def sample(x: jax.Array, key: jax.Array) -> jax.Array:
        logits = model.logits(model.norm(x))
        if temperature is None:
            return logits.argmax(-1)
        return jax.random.categorical(key, logits / temperature)

    def decode_step(carry: _Carry, key: jax.Array) -> tuple[_Carry, jax.Array]:
        caches, token = carry
        token = sample(forward(caches, token[:, None], None)[:, 0], key)
        return (caches, token), token

    keys = jax.random.split(jax.random.key(seed), steps)
    hidden = forward(caches, prompts, lengths)
    first = sample(hidden[jnp.arange(len(prompts)), lengths - 1], keys[0])
    _, rest = jax.lax.scan(decode_step, (caches, first), keys[1:])
    return spmd.shard(jnp.vstack([first, rest]).T, jax.P())  # so every process can read it


def _init_cache(model: GPT, batch: int, length: int) -> nnx.KVCache:
    mesh = model.checked_mesh()
    shape = (batch, length, model.heads, model.width // model.heads)
    spec = make_even_spec(mesh, shape, [batch_axes(mesh), None, MODEL])
    return nnx.KVCache(shape, dtype=model.dtype or jnp.float32, spec=spec)


def _check_arguments(
    model: GPT, prompts: Sequence[Sequence[int]], steps: int, temperature: float
) -> None:
    if not (steps >= 0 and temperature >= 0):
        raise ValueError(f"steps is {steps} and temperature {temperature}. Pass 0 or more.")
    for index, prompt in enumerate(prompts):
        ids = np.asarray(prompt)
        if ids.ndim != 1 or not ids.size or ids.dtype.kind not in "iu":
            raise ValueError(f"Prompt {index} is {prompt!r}. Pass lists of at least one token id.")
        if unknown := ids[(ids < 0) | (ids >= model.vocabulary)].tolist():
            raise ValueError(
                f"Prompt {index} holds the id {unknown[0]}, but the vocabulary runs from 0 to "
                f"{model.vocabulary - 1}. Use the model's own tokenizer."
            )
        if len(ids) + steps > model.context:
            raise ValueError(
                f"Prompt {index} has {len(ids)} tokens, and {steps} more would exceed the model's "
                f"context of {model.context}. Shorten the prompt, or ask for fewer."
            )

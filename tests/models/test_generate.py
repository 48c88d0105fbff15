"""``generate`` gives the tokens that uncached forward passes do."""

import jax
import numpy as np
import pytest

from flax_xla_ops import nnx
from flax_xla_ops.models import GPT, generate
from tests.models.helpers import CLASSES, build_abstract, build_from_state, initial_state, use_mesh

PROMPTS, NEW_TOKENS = [[3], [1, 4, 1, 5, 2], [0, 2, 0], [5, 5]], 7


@pytest.fixture(scope="module")
def gpt_state():
    """A GPT's state with large weights, so that every token and position affects the next token."""
    params, rest = nnx.split_state(initial_state("gpt"), nnx.Param, ...)
    scaled = jax.tree.map(lambda x: 4 * np.asarray(x) if np.std(x) > 0 else x, params)
    return nnx.merge_state(scaled, rest)


@pytest.fixture(scope="module")
def uncached_tokens(gpt_state):
    model, forward = build_from_state("gpt", gpt_state), jax.jit(GPT.__call__)
    texts = [list(prompt) for prompt in PROMPTS]
    for _ in range(NEW_TOKENS):
        logits = np.asarray(forward(model, np.array([np.resize(text, 12) for text in texts])))
        for text, row in zip(texts, logits, strict=True):
            text.append(int(row[len(text) - 1].argmax()))
    assert len({token for text in texts for token in text[-NEW_TOKENS:]}) > 2
    return [text[-NEW_TOKENS:] for text in texts]


@pytest.mark.slow(except_for=["data=2,model=2"])
@pytest.mark.parametrize("mesh", ["", "data=2,model=2", "fsdp=4,stage=2"])
def test_cached_generation_equals_full_passes(gpt_state, uncached_tokens, mesh):
    with use_mesh(mesh):
        assert (
            generate(build_from_state("gpt", gpt_state, dropout=0.5), PROMPTS, NEW_TOKENS)
            == uncached_tokens
        )


def test_sampling_follows_the_softmax_and_the_seed(gpt_state):
    model, prompts = build_from_state("gpt", gpt_state), [PROMPTS[1]] * 2000
    samples = [np.ravel(generate(model, prompts, 1, temperature=0.3, seed=s)) for s in (0, 0, 1)]
    np.testing.assert_array_equal(samples[0], samples[1])
    assert (samples[0] != samples[2]).any()
    probabilities = jax.jit(
        lambda model: jax.nn.softmax(model(np.array(prompts[:1]))[0, -1] / 0.3)
    )(model)
    np.testing.assert_allclose(
        np.bincount(samples[0], minlength=CLASSES) / 2000, probabilities, atol=0.04
    )


@pytest.mark.parametrize(
    ("prompts", "steps", "message"),
    [
        ([[1], [1] * 5], 8, "Prompt 1 has 5 tokens, and 8 more would exceed .* context of 12"),
        ([[]], 1, "at least one token"),
        ([1, 2], 1, "Pass lists"),
        ([[1, CLASSES]], 1, f"the id {CLASSES}"),
        ([[1]], -1, "steps is -1"),
    ],
    ids=["too_long", "empty_prompt", "flat_list", "unknown_id", "negative_steps"],
)
def test_errors_name_the_bad_argument(prompts, steps, message):
    with pytest.raises(ValueError, match=message):
        generate(build_abstract("gpt"), prompts, steps)


def test_zero_steps_give_empty_lists():
    assert generate(build_abstract("gpt"), [[1], [2]], 0) == [[], []]

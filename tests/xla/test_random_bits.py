"""``xla_rng_bit_generator`` without 64-bit mode."""

from functools import partial

import jax
import numpy as np
import pytest

from flax_xla_ops import xla


@pytest.mark.parametrize(("algorithm", "words"), [(1, 2), (1, 3), (2, 2)])
def test_a_uint32_state_gives_the_same_bits(algorithm, words):
    states = np.random.default_rng(0).integers(2**64, size=(2, words), dtype="uint64")
    generate = partial(xla.xla_rng_bit_generator, algorithm, shape=[3, 2], dtype=np.uint32)
    got = jax.vmap(generate)(states.view("uint32"))
    with jax.enable_x64(True):
        for state, *results in zip(states, *got, strict=True):
            for a, b in zip(results, generate(state), strict=True):
                np.testing.assert_array_equal(a, np.asarray(b).view("uint32"))

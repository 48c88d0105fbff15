"""Inputs and checks that the cache and attention tests share."""

import numpy as np
from jax import P

from flax_xla_ops import nnx
from tests.helpers import assert_close, normal

TOKENS = normal(4, 8, 4)
LENGTHS = np.array([5, 2, 4, 1])
SPLITS = {"batch": P("d"), "length": P(None, "d"), "batch and heads": P("d", None, "e")}
jit_call = nnx.jit(lambda layer, *args, **options: layer(*args, **options))


def assert_decodes(step, want, tolerance=1e-5):
    """Checks ``step`` on ragged prompts, then on one token, then on two at once."""
    prompts = np.where((np.arange(5) < LENGTHS[:, None])[..., None], TOKENS[:, :5], 100)
    first = np.asarray(step(prompts, lengths=LENGTHS))
    following = np.stack([row[n : n + 3] for row, n in zip(TOKENS, LENGTHS, strict=True)])
    rest = np.concatenate([step(following[:, :1]), step(following[:, 1:])], 1)
    for row, n in enumerate(LENGTHS):
        got = np.concatenate([first[row, :n], rest[row]])
        assert_close(got, np.asarray(want)[row, : n + 3], tolerance)

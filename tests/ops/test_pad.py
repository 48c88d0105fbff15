"""The pad behind ``xla_pad``."""

import jax
import jax.numpy as jnp
import pytest

from flax_xla_ops import xla

pytestmark = pytest.mark.optimised


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_gradient_of_a_padding_value_does_not_cancel(dtype):
    x = jnp.ones((32, 32), dtype)
    _, pull_back = jax.vjp(lambda v: xla.xla_pad(x, v, [0, 0], [32, 0], [0, 0]), x[0, 0])
    assert pull_back(jnp.concatenate([1e9 * x, x]))[0] == 1024

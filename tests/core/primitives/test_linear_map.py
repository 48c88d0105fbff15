"""A sine whose JVP goes through ``linear_map``, against JAX's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flax_xla_ops._core.primitives.linear_map import linear_map
from tests.core.primitives.transformations import TRANSFORMATIONS
from tests.helpers import assert_close, normal


@jax.custom_jvp
def sin(x):
    return jnp.sin(x)


@sin.defjvp
def sin_jvp(primals, tangents):
    def scale(residuals, arrays):
        return [jnp.cos(residuals[0]) * arrays[0]]

    return sin(*primals), linear_map(scale, scale, primals, tangents)[0]


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_matches_plain_jax(name):
    transform, x = TRANSFORMATIONS[name], normal(2, 3)
    assert_close(jax.jit(transform(sin))(x), jax.jit(transform(jnp.sin))(x))


def test_backward_is_the_transpose_and_gets_none_for_an_unused_output():
    is_unused = []

    def forward(_, tangents):
        return [tangents[0], tangents[0]]

    def backward(_, cotangents):
        is_unused.extend(cotangent is None for cotangent in cotangents)
        return [7 * cotangents[1]]  # not the true transpose, to show that it is used

    one = np.float32(1)
    transpose = jax.linear_transpose(lambda t: linear_map(forward, backward, [], [t])[1], one)
    assert transpose(one) == (7,)
    assert is_unused == [True, False]

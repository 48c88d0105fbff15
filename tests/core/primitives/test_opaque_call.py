"""``opaque_call``, against calling the function directly."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flax_xla_ops._core.primitives.opaque_call import opaque_call
from tests.core.primitives.transformations import TRANSFORMATIONS
from tests.helpers import assert_close, normal


def call_with_every_kind_of_value(call, x):
    """Has a closure, an integer argument, an integer result and an unused result."""

    def f(y, power):
        return {"used": jnp.sin(x) * y**power, "unused": jnp.cos(y), "index": jnp.argmax(y)}

    results = call(f, jnp.exp(x), np.int32(2))
    return results["used"] + results["index"]


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_matches_a_direct_call(name):
    def run(call):
        return jax.jit(TRANSFORMATIONS[name](lambda x: call_with_every_kind_of_value(call, x)))

    x = normal(2, 3)
    assert_close(run(opaque_call)(x), run(lambda f, *args: f(*args))(x))


def test_the_backward_pass_saves_only_the_inputs():
    x = jnp.asarray(normal(5))
    _, pull_back = jax.vjp(lambda x: opaque_call(lambda y: jnp.exp(jnp.sin(y)), x), x)
    assert_close(jax.tree.leaves(pull_back), [x])

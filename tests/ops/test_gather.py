"""The gather behind ``xla_gather``."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from flax_xla_ops import xla

pytestmark = pytest.mark.optimised


def test_a_clamped_gather_has_a_gradient():
    def total(x):
        numbers = lax.GatherDimensionNumbers((), (0,), (0,))
        return xla.xla_gather(x, [[9]] * 1000 + [[-1]], [1], numbers, False).sum()

    assert jax.grad(total)(jnp.ones(3, "bfloat16")).tolist() == [1, 0, 1000]

"""``select_and_scatter``."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flax_xla_ops import ops
from tests.helpers import assert_close, normal
from tests.ops.reductions.helpers import X


def test_select_and_scatter_is_a_max_pools_gradient():
    x, padding = normal(2, 7, 6).round(), [(0, 0), (1, 1), (0, 2)]
    geometry = (1, 3, 3), (1, 2, 1), padding
    y, pull_back = jax.vjp(lambda x: lax.reduce_window(x, -np.inf, lax.max, *geometry), x)
    source = normal(*y.shape)
    got = ops.select_and_scatter(x, lax.ge, *geometry, source, 0.0, lax.add)
    assert_close(got, pull_back(source)[0])


def test_select_and_scatter_applies_windows_in_order():
    source, digits = jnp.array([1, 2, 3, 4, 5]), lambda a, b: 10 * a + b
    got = ops.select_and_scatter(X[:3], lax.ge, (2,), (1,), [(2, 1)], source, 0, digits)
    assert got.tolist() == [2, 34, 5]  # the first window is all padding

"""``sort_with``."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flax_xla_ops import ops
from tests.helpers import normal

pytestmark = pytest.mark.optimised


@given(st.lists(st.integers(-5, 5), max_size=70), st.sampled_from([jnp.less, jnp.less_equal]))
def test_a_comparator_sorts_stably(values, less):
    x = np.array(values, "int32")
    (got,) = ops.sort_with([x], lambda a, b: less(abs(a), abs(b)))
    assert got.tolist() == sorted(values, key=abs)


def test_a_comparator_may_close_over_traced_values():
    x = normal(5000)
    nearest = jax.jit(lambda to: ops.sort_with([x], lambda a, b: abs(a - to) < abs(b - to))[0])
    np.testing.assert_array_equal(nearest(0.5), x[np.argsort(abs(x - 0.5), stable=True)])


def test_an_inconsistent_comparator_still_permutes():
    (got,) = ops.sort_with([np.arange(50)], lambda a, b: (a * 7 + b) % 3 == 0)
    assert sorted(got.tolist()) == list(range(50))

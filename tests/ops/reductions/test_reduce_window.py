"""``reduce_window``, against its definition and finite differences."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

from flax_xla_ops import ops
from tests.helpers import assert_close, assert_matches_finite_differences, normal
from tests.ops.reductions.helpers import REDUCERS, X, custom_add, gradient_of_sum


def test_gradients_that_lax_lacks():
    assert gradient_of_sum(lambda x: ops.reduce_window(x, 1.0, lax.mul, (2,)), X) == [3, 3, 7, 2]
    sliding_sum = partial(ops.reduce_window, computation=lax.add, window_dimensions=(2,))
    assert gradient_of_sum(lambda x: sliding_sum(x, jnp.zeros(())), X) == [1, 2, 2, 1]
    assert gradient_of_sum(lambda start: sliding_sum(X, start), 0.0) == 3
    dilated = partial(ops.reduce_window, window_dimensions=(2,), window_dilation=(2,))
    assert gradient_of_sum(lambda x: dilated(x, -jnp.inf, lax.max), X) == [0, 0, 1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("name", REDUCERS)
@given(data=st.data())
def test_any_window(name, data):
    def each(low, high):
        return np.array(data.draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank)))

    rank = data.draw(st.integers(1, 3))
    shape, window, strides, lhs_dilation, dilation = (each(1, most) for most in (5, 3, 3, 2, 2))
    low, high = each(-1, 3), each(-1, 3)
    x, (function, reference) = normal(*shape), REDUCERS[name]
    geometry = window, strides, np.stack([low, high], 1), lhs_dilation, dilation

    def run(x, start):
        return ops.reduce_window(x, start, function, *geometry)

    room = (shape - 1) * lhs_dilation + low + high - (window - 1) * dilation
    want = np.full(np.maximum(room // strides + 1, 0), 0.25, "float32")
    for out in np.ndindex(want.shape):
        for tap in np.ndindex(*window):
            index, remainder = np.divmod(out * strides + tap * dilation - low, lhs_dilation)
            if not remainder.any() and (index >= 0).all() and (index < shape).all():
                want[out] = reference(want[out], x[tuple(index)])
    assert_close(run(x, 0.25), want)
    if data.draw(st.integers(0, 3)) == 0:
        assert_matches_finite_differences(run, x, 0.25)


@pytest.mark.parametrize("add", [lax.add, custom_add])
def test_low_precision_gradients_are_summed_in_float32(add):
    def windows(x):
        return ops.reduce_window(x, 0.0, add, (1000,), padding=999).astype("float32")

    assert gradient_of_sum(windows, jnp.ones(1, "bfloat16")) == [1000]

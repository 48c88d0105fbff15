"""``DynamicUpdateSlice`` in NNX and Linen, against Python lists."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flax_xla_ops import linen, nnx
from tests.helpers import assert_close, normal, with_gradients
from tests.layers.decoding import jit_call
from tests.layers.helpers import KEY


@given(
    ring=st.booleans(),
    writes=st.lists(
        st.tuples(st.sampled_from([1, 3, 6]), st.integers(0, 6)), min_size=1, max_size=4
    ),
)
def test_each_row_is_written_at_its_own_position(ring, writes):
    layer, rows = nnx.DynamicUpdateSlice((2, 3, 5), -1, ring=ring), [[], []]
    want = np.zeros((2, 3, 5), "float32")
    for seed, (count, length) in enumerate(writes):
        update, lengths = normal(2, 3, count, seed=seed), np.array([count, min(length, count)])
        y = jit_call(layer, update, lengths)
        for row, entries in enumerate(rows):
            entries += list(update[row].T[: lengths[row]])
            if ring or len(entries) <= 5:
                for index, entry in enumerate(entries):
                    want[row, :, index % 5] = entry
        full = np.array([not ring and len(entries) > 5 for entries in rows])
        np.testing.assert_array_equal(layer.buffer[...], want)
        np.testing.assert_array_equal(layer.overflowed[...], full)
        np.testing.assert_array_equal(y, np.where(full[:, None, None], np.nan, want))


def test_writing_past_the_end_raises_and_loses_nothing():
    layer = nnx.DynamicUpdateSlice((3, 2), 0, dtype="int32")
    layer(jnp.ones((2, 2), int))
    with pytest.raises(IndexError, match="needs 4 entries, but the buffer holds 3"):
        layer(jnp.zeros((2, 2), int))
    np.testing.assert_array_equal(layer(jnp.full((1, 2), 7))[:, 0], [1, 1, 7])


def test_gradients_reach_the_entries_that_are_kept():
    def write_twice(first, second):
        layer = nnx.DynamicUpdateSlice((1, 3), 1, ring=True)
        layer(first)
        return layer(second)

    def plain(first, second):
        return jnp.stack([second[:, 1], first[:, 1], second[:, 0]], 1)

    args = normal(1, 2), normal(1, 2, seed=1)
    assert_close(jax.jit(with_gradients(write_twice))(*args), with_gradients(plain)(*args))


def test_linen_buffer():
    layer, update = linen.DynamicUpdateSlice((2, 3), 1), jnp.array([[1.0, 2], [3, 4]])
    variables = layer.init(KEY, update)
    assert not variables["cache"]["buffer"].any()
    step = jax.jit(partial(layer.apply, mutable="cache"))
    _, variables = step(variables, update, jnp.array([2, 1]))
    y, variables = step(variables, update)
    np.testing.assert_array_equal(y, [[np.nan] * 3, [3, 3, 4]])
    np.testing.assert_array_equal(variables["cache"]["overflowed"], [True, False])


def test_an_axis_out_of_range_is_rejected():
    with pytest.raises(ValueError, match="axis is 2"):
        nnx.DynamicUpdateSlice((2, 2), 2)

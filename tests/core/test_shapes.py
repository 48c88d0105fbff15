"""Integer arithmetic, against NumPy and plain search."""

import math
from itertools import product

import jax
import numpy as np

from flax_xla_ops._core.shapes import ceil_div, is_static, largest_divisor, unravel_index


def test_ceil_div_rounds_up():
    for numerator, denominator in product(range(-9, 10), range(1, 5)):
        assert ceil_div(numerator, denominator) == math.ceil(numerator / denominator)


def test_largest_divisor():
    assert [largest_divisor(12, limit) for limit in (0, 1, 5, 6, 11, 99)] == [1, 1, 4, 6, 6, 12]
    assert largest_divisor(13, 12) == 1


def test_is_static_refuses_symbolic_dimensions():
    (batch,) = jax.export.symbolic_shape("batch")
    assert is_static(0, np.int64(3))
    assert not is_static(3, batch)


def test_unravel_index_matches_numpy():
    sizes, indices = (2, 1, 3, 4), np.arange(24)
    want = np.unravel_index(indices, sizes)
    np.testing.assert_array_equal(np.transpose([unravel_index(i, sizes) for i in range(24)]), want)
    traced = jax.jit(jax.vmap(lambda index: unravel_index(index, sizes)))(indices)
    np.testing.assert_array_equal(traced, want)


def test_unravel_index_keeps_static_coordinates_as_integers():
    assert [type(i) for i in unravel_index(5, (2, 3))] == [int, int]
    assert type(unravel_index(jax.device_put(1), (2, 1))[1]) is int

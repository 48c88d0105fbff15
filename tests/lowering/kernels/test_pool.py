"""The pooling kernels against stock Flax, with every access checked, at each vector width."""

from functools import partial

import jax
import numpy as np
import pytest
from flax import linen
from hypothesis import given, settings
from hypothesis import strategies as st

from flax_xla_ops import ops
from tests.helpers import assert_close, normal, with_gradients
from tests.lowering.kernels.targets import generate_for, widths


@st.composite
def pools(draw):
    rank = draw(st.sampled_from([2, 1, 3]))

    def each(*values):
        return tuple(draw(st.sampled_from(values)) for _ in range(rank))

    sizes = each(*{1: (5, 1009), 2: (5, 23, 41), 3: (5, 11)}[rank])
    batch = draw(st.sampled_from([(3,), (), (2, 2)]))
    x = normal(*batch, *sizes, draw(st.sampled_from([37, 3, 8, 130])))
    padding = draw(st.sampled_from(["SAME", "VALID"]))
    window = {"window_shape": each(3, 1, 2, 5), "strides": each(2, 1, 3), "padding": padding}
    return x.round(1), window  # rounding makes ties


@settings(max_examples=settings().max_examples // 2)
@given(pools(), st.sampled_from(["max_pool", "avg_pool", "min_pool"]), widths)
def test_values_and_derivatives_match_stock(case, name, width):
    x, window = case
    ours, stock = (partial(getattr(library, name), **window) for library in (ops, linen.pooling))
    with generate_for(width):
        assert {op.path for op in ops.explain(with_gradients(ours), x).ops} == {"kernel"}
        got = jax.jit(with_gradients(ours))(x)
        tangent = jax.jit(lambda x: jax.jvp(ours, (x,), (x + 1,))[1])(x)
    assert_close(got, jax.jit(with_gradients(stock))(x))
    assert_close(tangent, jax.jvp(stock, (x,), (x + 1,))[1])


@pytest.mark.parametrize("name", ["max_pool", "avg_pool"])
@pytest.mark.parametrize("strides", [(1, 1), (2, 3)])
def test_large_overlapping_windows(name, strides):
    x = normal(3, 17, 23, 21).round(1)
    x[0, :9, :9] = -np.inf if name == "max_pool" else 0  # ties with the padding
    window = {"window_shape": (13, 11), "strides": strides, "padding": "SAME"}
    ours, stock = (partial(getattr(library, name), **window) for library in (ops, linen))
    assert_close(jax.jit(with_gradients(ours))(x), jax.jit(with_gradients(stock))(x))


@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "float16"])
def test_max_pool_is_exact_in_every_float(dtype):
    with jax.enable_x64(True):
        x = normal(2, 9, 9, 19, dtype=dtype)
        x[0, 4, 4, 7] = np.nan
        got = ops.max_pool(x, (3, 3), (2, 2), "SAME")
        want = linen.max_pool(x, (3, 3), (2, 2), "SAME")
    assert_close(got, want, 0)


def test_a_maximum_equals_one_of_its_inputs_exactly():
    @jax.jit
    def count_peaks(x):
        x = (x / 3 + 0.1) * 7 * 0.3
        return (ops.max_pool(x, (4, 4), (4, 4)).repeat(4, 1).repeat(4, 2) == x).sum()

    assert count_peaks(normal(2, 16, 16, 8)) == 2 * 4 * 4 * 8

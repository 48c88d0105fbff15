"""``sort``, ``sort_key_val`` and ``top_k``, against lax bit for bit."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from flax_xla_ops import ops, xla
from tests.helpers import assert_close, mesh_of, normal, traffic, with_gradients

pytestmark = pytest.mark.optimised

DTYPES = ["float32", "bfloat16", "float16", "float8_e5m2", "int32", "uint32", "int8", "bool"]
DTYPES_64_BIT = ["float64", "int64", "uint64"]
TOTAL_ORDER = [-np.nan, -np.inf, -2, -0.0, 0.0, 1, np.inf, np.nan]


def with_ties(dtype, *shape, seed=0):
    if jnp.issubdtype(dtype, jnp.integer):
        limits = jnp.iinfo(dtype)
        values = np.array([limits.min, limits.max, limits.max // 2 + 1, 0, 1], dtype)
    else:
        values = np.array(TOTAL_ORDER).astype(jnp.dtype(dtype))
    return np.random.default_rng(seed).choice(values, shape)


def assert_same_bits(got, want):
    for a, b in zip(got, want, strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        np.testing.assert_array_equal(
            *(np.ascontiguousarray(x, "complex128").view(float) for x in (a, b))
        )
        if a.dtype == "float32":
            np.testing.assert_array_equal(np.signbit(a), np.signbit(b))


@pytest.mark.slow(except_for=["2-1-0-float32"])
@pytest.mark.parametrize("dtype", [*DTYPES, *DTYPES_64_BIT, "complex64"])
@pytest.mark.parametrize(("count", "num_keys", "dimension"), [(1, 1, -1), (2, 1, 0), (3, 2, 1)])
def test_sort_matches_lax(dtype, count, num_keys, dimension):
    with jax.enable_x64(dtype in DTYPES_64_BIT):
        arrays = [with_ties(dtype, 9, 40, seed=seed) for seed in range(count)]
        assert_same_bits(*(m.sort(arrays, dimension, num_keys=num_keys) for m in (ops, lax)))


@pytest.mark.slow(except_for=["2--1-bfloat16"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32", "uint32", "bool"])
@pytest.mark.parametrize(("k", "axis"), [(0, -1), (2, -1), (40, 1), (3, 0)])
def test_top_k_matches_lax(dtype, k, axis):
    x = with_ties(dtype, 9, 40)
    assert_same_bits(ops.top_k(x, k, axis=axis), lax.top_k(x, k, axis=axis))


def test_unsigned_floats_and_arrays_as_constants():
    x = jnp.array([4, 0.5, 1], "float8_e8m0fnu")
    assert ops.sort(x, jnp.array(0)).astype(float).tolist() == [0.5, 1, 4]
    assert ops.top_k(x, jnp.array(2))[1].tolist() == [0, 2]


def test_gradients_at_ties_match_lax():
    def run(library, x):
        return (
            library.sort(x)[:, :5]
            + library.top_k(x, 5)[0]
            + library.sort_key_val(x, x * x)[1][:, :5]
        )

    x = normal(3, 80).round()
    assert_close(*(with_gradients(partial(run, m))(x) for m in (ops, lax)))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_total_order(dtype):
    want = np.array(TOTAL_ORDER).astype(jnp.dtype(dtype))
    shuffle = np.array([4, 7, 2, 3, 0, 6, 1, 5])
    keys, values = xla.xla_key_value_sort(want[shuffle], shuffle)
    assert values.tolist() == list(range(8))
    assert_same_bits([keys, xla.xla_sort(want[shuffle])], [want, want])


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize(
    "function",
    [ops.sort, lambda x: ops.top_k(x, 2)[0], xla.xla_sort],
    ids=["sort", "top_k", "xla_sort"],
)
def test_a_sharded_batch_sends_nothing(kind, function):
    with mesh_of(kind):
        assert traffic(with_gradients(function), jax.device_put(normal(8, 64), jax.P("d"))) == {}


@pytest.mark.parametrize("name", ["sort", "top_k"])
def test_other_platforms_get_no_64_bit_keys(name):
    function = ops.sort if name == "sort" else partial(ops.top_k, k=9)
    text = jax.export.export(jax.jit(function), platforms=["tpu"])(normal(16)).mlir_module()
    assert name in text
    assert "xi64>" not in text

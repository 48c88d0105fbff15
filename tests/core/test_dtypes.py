"""Float32 accumulation and ordering, against values worked out by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flax_xla_ops._core.dtypes import extreme_identity, gather_with_float32_grad, total_order_key


def test_gather_sums_its_gradient_in_float32():
    """A running bfloat16 sum of ones stops at 256."""
    x, indices = jnp.ones(2, "bfloat16"), np.zeros(1024, "int32")
    gradient = jax.grad(lambda x: gather_with_float32_grad(lambda x, i: x[i], x, indices).sum())
    np.testing.assert_array_equal(jax.jit(gradient)(x), np.array([1024, 0], x.dtype), strict=True)


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        ("bfloat16", -np.inf, np.inf),
        ("float8_e4m3fn", -448, 448),
        ("int8", -128, 127),
        ("bool", False, True),
    ],
)
def test_extreme_identity(dtype, low, high):
    assert float(extreme_identity(jnp.dtype(dtype), largest=True)) == low
    assert float(extreme_identity(jnp.dtype(dtype), largest=False)) == high


@pytest.mark.parametrize("dtype", ["float32", "float16", "uint32", "uint8"])
def test_total_order_key_increases_with_the_value(dtype):
    if dtype.startswith("float"):
        increasing = [-np.nan, -np.inf, -2, -1, -0.0, 0.0, 1, np.inf, np.nan]
    else:
        top = np.iinfo(dtype).max
        increasing = [0, 1, top // 2, top // 2 + 1, top]
    keys = np.asarray(jax.jit(total_order_key)(np.array(increasing, dtype)))
    assert keys.dtype.kind == "i"
    assert (keys[:-1] < keys[1:]).all()

"""The pools, against Flax's."""

from contextlib import nullcontext

import flax.nnx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax import lax

from flax_xla_ops import ops
from tests.helpers import AXIS_TYPES, assert_close, compiled, mesh_of, normal, with_gradients

pytestmark = pytest.mark.optimised

POOLS = ["max_pool", "min_pool", "avg_pool"]


@st.composite
def windows(draw, sizes=(7, 2, 4, 9, 12)):
    rank = draw(st.sampled_from((2, 1, 3)))

    def each(*values):
        return tuple(draw(st.sampled_from(values)) for _ in range(rank))

    size, window, strides = each(*sizes), each(3, 1, 2, 4, 8), each(2, 1, 3, 4)
    pairs = tuple(zip(each(1, 0, 2), each(0, 1, 3), strict=True))
    padding = draw(st.sampled_from(["SAME", "VALID", pairs]))
    if padding != "SAME":
        extra = np.sum(pairs, 1) if padding == pairs else 0
        assume(all(np.add(size, extra) >= window))
    return (4, *size, 4), (window, strides, padding)


def run(pool, x, window, **options):
    return jax.jit(with_gradients(lambda x: pool(x, *window, **options)))(x)


def gradient_of_sum(pool, x, *args, **kwargs):
    return jax.jit(jax.grad(lambda x: pool(x, *args, **kwargs).sum()))(x).ravel()


@pytest.mark.slow
@settings(max_examples=2 * settings().max_examples)
@given(st.sampled_from(POOLS), windows(), st.sampled_from([0.0, np.nan, np.inf, -np.inf]))
def test_matches_flax_through_ties_and_non_finite_values(name, case, special):
    shape, window = case
    x = normal(*shape).round()
    x[normal(*shape, seed=2) > 1.2] = special
    assert_close(run(getattr(ops, name), x, window), run(getattr(flax.nnx, name), x, window))


@pytest.mark.slow
@given(
    st.sampled_from(POOLS),
    windows(sizes=(8, 4, 12)),
    st.sampled_from(list(AXIS_TYPES)),
    st.sampled_from([{"d": 4}, {"d": 2, "e": 2}]),
    st.sampled_from([1, 0, -1, -2]),
)
def test_any_split_gives_the_one_device_result(name, case, kind, sizes, dim):
    shape, window = case
    x = normal(*shape).round()
    want = run(getattr(flax.nnx, name), x, window)
    with mesh_of(kind, **sizes):
        x = jax.device_put(x, jax.P(*[None] * (dim % x.ndim), "d"))
        assert_close(run(getattr(ops, name), x, window), want)


@pytest.mark.parametrize("kind", AXIS_TYPES)
@pytest.mark.parametrize(("pool", "sign"), [(ops.max_pool, 1), (ops.min_pool, -1)])
def test_gradient_along_a_sharded_axis(kind, pool, sign):
    with mesh_of(kind):
        x = jax.device_put(sign * np.arange(8, dtype="float32").reshape(1, 8, 1), jax.P(None, "d"))
        gradient = gradient_of_sum(pool, x, (3,), (1,), "SAME")
    np.testing.assert_array_equal(gradient, [0, 1, 1, 1, 1, 1, 1, 2])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("side", [32, 34, 96])
def test_average_in_low_precision_is_summed_in_float32(dtype, side):
    y = ops.avg_pool(jnp.ones((1, side, side, 1), dtype), (32, 32), (32, 32) if side > 64 else None)
    assert y.dtype == dtype
    np.testing.assert_array_equal(y.astype("float32"), 1)


def test_gradient_in_low_precision_is_summed_in_float32():
    x = jnp.zeros((1, 63, 63, 1), "bfloat16").at[0, 31, 31].set(1)
    assert gradient_of_sum(ops.max_pool, x, (32, 32)).max() == 1024
    assert gradient_of_sum(ops.avg_pool, x, (32, 32)).max() == 1


@pytest.mark.parametrize(
    ("name", "value", "gradient"),
    [
        ("max_pool", [2, 4], [0, 0, 1, 1]),
        ("min_pool", [1, 3], [1, 1, 0, 0]),
        ("avg_pool", [1.5, 3.5], [0.5] * 4),
    ],
)
def test_dilated_window(name, value, gradient):
    x, pool = jnp.array([1.0, 3, 2, 4]).reshape(1, 4, 1), getattr(ops, name)
    np.testing.assert_array_equal(pool(x, (2,), window_dilation=(2,)).ravel(), value)
    np.testing.assert_array_equal(gradient_of_sum(pool, x, (2,), window_dilation=2), gradient)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("count_include_pad", [True, False])
def test_average_counts_padding_as_flax_does(dtype, count_include_pad):
    x = normal(2, 3, 7, 6, 2).round().astype(jnp.dtype(dtype))
    window = ((3, 2), (2, 1), "SAME", count_include_pad)
    tolerance = 1e-5 if dtype == "float32" else 2**-7
    assert_close(run(ops.avg_pool, x, window), run(flax.nnx.avg_pool, x, window), tolerance)


@pytest.mark.parametrize("padding", [1, (1, 1), [[1, 1], 1]])
@pytest.mark.parametrize("batch", [(), (2,), (2, 3), (0,)])
def test_integer_padding_and_any_batch_shape(padding, batch):
    x = normal(*batch, 5, 6, 2)
    want = flax.nnx.max_pool(x.reshape(-1, 5, 6, 2), (3, 3), (2, 2), ((1, 1), (1, 1)))
    got = ops.max_pool(x, [3, 3], 2, padding)
    np.testing.assert_array_equal(got, want.reshape(*batch, 3, 3, 2), strict=True)


@pytest.mark.slow(except_for=["max_pool-float8_e4m3fn"])
@pytest.mark.parametrize("dtype", ["uint8", "int32", "bool", "float16", "float8_e4m3fn"])
@pytest.mark.parametrize("name", ["max_pool", "min_pool"])
def test_other_dtypes(name, dtype):
    x = (normal(2, 5, 5, 3) * 3).round().astype("int32").astype(jnp.dtype(dtype))
    want = getattr(flax.nnx, name)(x.astype("float32"), (3, 3), (2, 2), "SAME").astype(dtype)
    np.testing.assert_array_equal(getattr(ops, name)(x, (3, 3), (2, 2), "SAME"), want, strict=True)


@pytest.mark.parametrize("dilation", [1, 2])
@pytest.mark.parametrize("fill", [None, np.nan, -np.inf])
def test_indices_point_at_the_result(dilation, fill):
    x = normal(2, 7, 6, 3)
    if fill is not None:
        x[normal(2, 7, 6, 3, seed=2) > -1] = fill
    y, indices = ops.max_pool(x, (3, 3), 2, 1, window_dilation=dilation, return_indices=True)
    assert indices.dtype == jnp.int32
    assert 0 <= indices.min() <= indices.max() < 42
    found = np.take_along_axis(x.reshape(2, 42, 3), np.reshape(indices, (2, -1, 3)), 1)
    np.testing.assert_array_equal(found.reshape(y.shape), y)


@pytest.mark.slow(except_for=["max_pool"])
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("name", POOLS)
def test_large_window_in_float64(name):
    x, window = normal(2, 10, 10, 3, dtype="float64"), ((9, 9), (1, 1), "SAME")
    want = run(getattr(flax.nnx, name), x, window)
    assert_close(run(getattr(ops, name), x, window), want, 1e-12)


def test_eager_backward_pass_saves_the_input_and_one_byte_for_each_output():
    """The platform, and so which of the two is read, is not known until it is lowered."""
    x = normal(2, 8, 8, 4)
    y, pull_back = jax.vjp(lambda x: ops.max_pool(x, (2, 2), (2, 2)), x)
    assert sum(kept.nbytes for kept in jax.tree.leaves(pull_back)) == x.nbytes + y.size


@pytest.mark.slow(except_for=["unrolled-None", "scan-None"])
@pytest.mark.parametrize("kind", [None, *AXIS_TYPES])
@pytest.mark.parametrize("loop", ["unrolled", "scan", "nested"])
def test_compiled_backward_pass_does_not_keep_the_input(loop, kind):
    depth, devices = 16, 4 if kind else 1

    def layer(x, _):
        # The product is linear, so nothing but the pool could need what it returns.
        y = ops.max_pool(x @ normal(32, 32), (2,), (2,))
        return jnp.concatenate([y, -y], 1), None

    def block(x, _):
        return lax.scan(layer, x, length=4)

    def loss(x):
        if loop == "nested":
            return lax.scan(block, x, length=depth // 4)[0].sum()
        return lax.scan(layer, x, length=depth, unroll=loop == "unrolled")[0].sum()

    with mesh_of(kind) if kind else nullcontext():
        x = jax.device_put(normal(8, 256, 32), jax.P("d") if kind else None)
        memory = compiled(jax.grad(loss), x).memory_analysis()
    # Each layer's argmax takes an eighth of the memory of its input.
    assert memory.temp_size_in_bytes < 0.6 * depth * x.nbytes / devices


@pytest.mark.parametrize("name", POOLS)
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"window_shape": (3, 3)}, r"window_shape \(3, 3\) covers .* only \(2, 2\)"),
        ({"window_shape": (2, 2), "window_dilation": 2}, r"covers \(3, 3\)"),
        ({"window_shape": 2}, "window_shape is 2"),
        ({"window_shape": (1, 1, 1, 1)}, r"inputs has shape \(1, 2, 2, 1\)"),
        ({"window_shape": (0, 1)}, r"window_shape is \(0, 1\)"),
        ({"window_shape": (1, 1), "strides": (1,)}, r"strides is \(1,\). Pass 2 integers"),
        ({"window_shape": (1, 1), "padding": "FULL"}, "padding is 'FULL'. Pass 'SAME'"),
    ],
)
def test_bad_arguments(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(ops, name)(jnp.ones((1, 2, 2, 1)), **arguments)

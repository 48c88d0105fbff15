import operator
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

from flax_xla_ops import ops, xla
from tests.helpers import assert_close, assert_matches_finite_differences, normal, with_gradients

X = jnp.array([1.0, 3.0, 2.0, 4.0])
ELEMENTS = lax.ScatterDimensionNumbers((), (0,), (0,))
REDUCERS = {
    "add": (lax.add, np.add),
    "max": (jnp.maximum, np.maximum),
    "min": (lax.min, np.minimum),
    "mul": (operator.mul, np.multiply),
    "ordered": (lambda a, b: a / 2 + jnp.sin(b), lambda a, b: a / 2 + np.sin(b)),
}


def gradient_of_sum(f, x):
    return jax.jit(jax.grad(lambda x: f(x).sum()))(x).tolist()


def test_gradients_that_lax_lacks():
    assert gradient_of_sum(lambda x: ops.reduce_window(x, 1.0, lax.mul, (2,)), X) == [3, 3, 7, 2]
    traced_start = partial(ops.reduce_window, computation=lax.add, window_dimensions=(2,))
    assert gradient_of_sum(lambda x: traced_start(x, jnp.zeros(())), X) == [1, 2, 2, 1]
    assert gradient_of_sum(lambda start: traced_start(X, start), 0.0) == 3
    dilated = partial(ops.reduce_window, window_dimensions=(2,), window_dilation=(2,))
    assert gradient_of_sum(lambda x: dilated(x, -jnp.inf, lax.max), X) == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("updates", "gradient"),
    [([2, 3, 4], [3, 2, 1]), ([0, 3, 0], [3, 0, 1]), ([0, 0, 4], [0, 0, 1])],
)
def test_scatter_mul_at_repeated_indices(updates, gradient):
    def scattered(updates):
        return ops.scatter_mul(jnp.ones(2), np.array([[0], [0], [1]]), updates, ELEMENTS)

    assert gradient_of_sum(scattered, jnp.array(updates, float)) == gradient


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
            index, hole = np.divmod(out * strides + tap * dilation - low, lhs_dilation)
            if not hole.any() and (index >= 0).all() and (index < shape).all():
                want[out] = reference(want[out], x[tuple(index)])
    assert_close(run(x, 0.25), want)
    if data.draw(st.integers(0, 3)) == 0:
        assert_matches_finite_differences(run, x, 0.25)


@pytest.mark.parametrize("name", [*REDUCERS, "sub", "second"])
@pytest.mark.parametrize("mode", ["drop", "clip"])
@pytest.mark.parametrize("window", [(1, 3), (2, 3), (2, 2)])
def test_any_scatter(name, mode, window):
    others = {"sub": (lax.sub, np.subtract), "second": (lambda _, b: b,) * 2}
    (function, reference), starts = (REDUCERS | others)[name], np.array([2, 0, 1, -1, 2, 3, 7, 1])
    x, updates = normal(4, 3), normal(len(starts), *window)
    numbers = lax.ScatterDimensionNumbers((1, 2), (), (0,))

    def run(x, updates):
        return ops.scatter(x, starts[:, None], updates, function, numbers, mode=mode)

    want, last = x.copy(), 4 - window[0]
    for at, update in zip(starts.clip(0, last) if mode == "clip" else starts, updates, strict=True):
        if 0 <= at <= last:
            place = np.s_[at : at + window[0], : window[1]]
            want[place] = reference(want[place], update)
    assert_close(run(x, updates), want)
    assert_matches_finite_differences(run, x, updates)


@pytest.mark.parametrize("count", [0, 1, 17, 32, 33, 64, 1100])
def test_reduce_keeps_the_order_and_starts_once(count):
    def compose(f, g):
        """Affine maps, as (slope, offset)."""
        return f[0] * g[0], f[1] * g[0] + g[1]

    slopes, offsets = 1 + normal(2, count) / 50, normal(2, count, seed=1)
    got = ops.reduce((slopes, offsets), (2.0, 3.0), compose, (1,))
    start = np.full(2, 2, "float32"), np.full(2, 3, "float32")
    assert_close(got, reduce(compose, zip(slopes.T, offsets.T, strict=True), start))


@pytest.mark.parametrize("function", [lax.max, lax.min, lax.add, lax.mul])
def test_reduce_shares_ties_as_lax_does(function):
    x = jnp.array([[1.0, 1.0, 0.0], [0.0, 0.0, 2.0]])
    start = {lax.max: -np.inf, lax.min: np.inf, lax.add: 0.0, lax.mul: 1.0}[function]
    ours, stock = (
        with_gradients(lambda x, m=m: m.reduce(x, start, function, (1,))) for m in (ops, lax)
    )
    assert_close(ours(x), stock(x))


def spelled_out(a, b):
    return b + a


NARROW_SUMS = {
    "reduce": lambda x, add: ops.reduce(x, 0.0, add, (0, 1)),
    "variadic": lambda x, add: ops.reduce([x], [0.0], lambda a, b: [add(*a, *b)], (0, 1))[0],
    "window": lambda x, add: ops.reduce_window(x, 0.0, add, x.shape),
    "scatter": lambda x, add: ops.scatter(
        0 * x[0, :1], np.zeros((x.size, 1), int), x.ravel(), add, ELEMENTS
    ),
    "select": lambda x, add: ops.select_and_scatter(
        x[:1, :1], lax.ge, x.shape, None, 63, x, 0, add
    ),
    "einsum": lambda x, _: ops.einsum("ab,c->c", x, x[0, :1]),
}


@pytest.mark.parametrize("total", NARROW_SUMS.values(), ids=NARROW_SUMS)
@pytest.mark.parametrize("add", [lax.add, spelled_out])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrow_floats_are_summed_wide(total, add, dtype):
    result = total(jnp.ones((64, 64), dtype), add)
    assert (result.item(), result.dtype) == (4096, dtype)


@pytest.mark.parametrize("add", [lax.add, spelled_out])
def test_narrow_window_gradients_are_summed_wide(add):
    def windows(x):
        return ops.reduce_window(x, 0.0, add, (1000,), padding=999).astype("float32")

    assert gradient_of_sum(windows, jnp.ones(1, "bfloat16")) == [1000]


def test_a_reducer_may_insist_on_its_narrow_type():
    x, two = jnp.ones(3, "bfloat16"), jnp.array(2, "bfloat16")
    assert ops.reduce(x, 0.0, lambda a, b: lax.add(a, lax.mul(b, two)), (0,)) == 6


def test_what_is_skipped_adds_no_nan():
    def pooled(x):
        return ops.reduce_window(x, -jnp.inf, jnp.logaddexp, (1, 2), padding=[(0, 0), (1, 1)])

    def bounded(x):
        counted = xla.xla_set_dynamic_dimension_size(x, 0, 2)
        return xla.xla_reduce(counted, -jnp.inf, [0], jnp.logaddexp)

    def dropped(updates):
        return ops.scatter(X, np.array([[0], [9]]), updates, lambda a, b: a + jnp.sqrt(b), ELEMENTS)

    assert gradient_of_sum(pooled, jnp.array([[np.nan, 0], [0, 0]]))[1] == [1.5, 1.5]
    assert gradient_of_sum(bounded, jnp.array([0, 0, np.nan, np.inf])) == [0.5, 0.5, 0, 0]
    assert gradient_of_sum(dropped, jnp.array([1.0, -1.0])) == [0.5, 0]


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


def test_eager_calls_compile_once():
    traces = []

    def reducer(a, b):
        traces.append(None)
        return a + 2 * b

    for _ in range(3):
        xla.xla_reduce(X, 0.0, [0], reducer)
    assert len(traces) == 1


@pytest.mark.parametrize("size", [4, 64])
def test_masked_logits_add_no_nan(size):
    mask = np.where((np.arange(size) == 0) | (np.arange(size) > 20), -np.inf, 0)
    x = normal(size)
    got = jax.grad(lambda x: ops.reduce(x + mask, -jnp.inf, jnp.logaddexp, (0,)))(x)
    assert_close(got, jax.nn.softmax(x + mask))
    windows = partial(ops.reduce_window, computation=jnp.logaddexp, window_dimensions=(2,))
    assert gradient_of_sum(lambda x: windows(x, -jnp.inf), jnp.array([0, -np.inf, 0])) == [1, 0, 1]


def test_what_is_skipped_adds_no_nan_to_a_closure():
    x = jnp.array([0.0, 1.0, 2.0])

    def divide(k):
        return lambda a, b: a + k / b

    for total in (
        lambda k: ops.scatter(x, np.array([[9], [0], [0]]), x, divide(k), ELEMENTS),
        lambda k: ops.reduce(x, 0.0, divide(k), (0,), where=[False, True, True]),
    ):
        assert gradient_of_sum(total, 1.0) == 1.5


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("add", [lax.add, spelled_out])
def test_huge_scatter_indices_are_dropped(add):
    def scattered(updates):
        indices = np.array([[2**32 + 1], [-(2**32) + 1], [2]])
        return ops.scatter(jnp.zeros(3), indices, updates, add, ELEMENTS)

    assert scattered(jnp.ones(3)).tolist() == gradient_of_sum(scattered, jnp.ones(3)) == [0, 0, 1]


def test_scatter_and_gather_on_a_scalar():
    nowhere, fields = np.zeros((2, 0), int), ((), (), ())

    def run(x):
        copies = xla.xla_gather(x, nowhere, [], lax.GatherDimensionNumbers(*fields), False)
        return ops.scatter(x, nowhere, copies, lax.add, lax.ScatterDimensionNumbers(*fields))

    assert jax.value_and_grad(run)(2.0) == (6, 3)

"""What the reductions share: float32 accumulation, and no NaN from skipped elements."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from flax_xla_ops import ops, xla
from tests.helpers import assert_close, normal
from tests.ops.reductions.helpers import ELEMENTWISE, X, custom_add, gradient_of_sum

SUMS = {
    "reduce": lambda x, add: ops.reduce(x, 0.0, add, (0, 1)),
    "variadic": lambda x, add: ops.reduce([x], [0.0], lambda a, b: [add(*a, *b)], (0, 1))[0],
    "window": lambda x, add: ops.reduce_window(x, 0.0, add, x.shape),
    "scatter": lambda x, add: ops.scatter(
        0 * x[0, :1], np.zeros((x.size, 1), int), x.ravel(), add, ELEMENTWISE
    ),
    "select": lambda x, add: ops.select_and_scatter(
        x[:1, :1], lax.ge, x.shape, None, 63, x, 0, add
    ),
    "einsum": lambda x, _: ops.einsum("ab,c->c", x, x[0, :1]),
}


@pytest.mark.slow(except_for=["bfloat16-add-reduce"])
@pytest.mark.parametrize("total", SUMS.values(), ids=SUMS)
@pytest.mark.parametrize("add", [lax.add, custom_add])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_low_precision_floats_are_summed_in_float32(total, add, dtype):
    result = total(jnp.ones((64, 64), dtype), add)
    assert (result.item(), result.dtype) == (4096, dtype)


def test_a_reducer_may_require_its_low_precision_dtype():
    x, two = jnp.ones(3, "bfloat16"), jnp.array(2, "bfloat16")
    assert ops.reduce(x, 0.0, lambda a, b: lax.add(a, lax.mul(b, two)), (0,)) == 6


def test_skipped_elements_add_no_nan():
    def pooled(x):
        return ops.reduce_window(x, -jnp.inf, jnp.logaddexp, (1, 2), padding=[(0, 0), (1, 1)])

    def bounded(x):
        counted = xla.xla_set_dynamic_dimension_size(x, 0, 2)
        return xla.xla_reduce(counted, -jnp.inf, [0], jnp.logaddexp)

    def dropped(updates):
        return ops.scatter(
            X, np.array([[0], [9]]), updates, lambda a, b: a + jnp.sqrt(b), ELEMENTWISE
        )

    assert gradient_of_sum(pooled, jnp.array([[np.nan, 0], [0, 0]]))[1] == [1.5, 1.5]
    assert gradient_of_sum(bounded, jnp.array([0, 0, np.nan, np.inf])) == [0.5, 0.5, 0, 0]
    assert gradient_of_sum(dropped, jnp.array([1.0, -1.0])) == [0.5, 0]


@pytest.mark.slow
@pytest.mark.parametrize("size", [4, 64])
def test_masked_logits_add_no_nan(size):
    mask = np.where((np.arange(size) == 0) | (np.arange(size) > 20), -np.inf, 0)
    x = normal(size)
    got = jax.grad(lambda x: ops.reduce(x + mask, -jnp.inf, jnp.logaddexp, (0,)))(x)
    assert_close(got, jax.nn.softmax(x + mask))
    windows = partial(ops.reduce_window, computation=jnp.logaddexp, window_dimensions=(2,))
    assert gradient_of_sum(lambda x: windows(x, -jnp.inf), jnp.array([0, -np.inf, 0])) == [1, 0, 1]


def test_skipped_elements_add_no_nan_to_a_closure():
    x = jnp.array([0.0, 1.0, 2.0])

    def divide(k):
        return lambda a, b: a + k / b

    for total in (
        lambda k: ops.scatter(x, np.array([[9], [0], [0]]), x, divide(k), ELEMENTWISE),
        lambda k: ops.reduce(x, 0.0, divide(k), (0,), where=[False, True, True]),
    ):
        assert gradient_of_sum(total, 1.0) == 1.5

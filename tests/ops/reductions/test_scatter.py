"""``scatter`` and ``scatter_mul``, against their definition and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from flax_xla_ops import ops, xla
from tests.helpers import assert_close, assert_matches_finite_differences, normal
from tests.ops.reductions.helpers import ELEMENTWISE, REDUCERS, custom_add, gradient_of_sum


@pytest.mark.parametrize(
    ("updates", "gradient"),
    [([2, 3, 4], [3, 2, 1]), ([0, 3, 0], [3, 0, 1]), ([0, 0, 4], [0, 0, 1])],
    ids=["no zeros", "one zero at a repeated index", "two zeros at a repeated index"],
)
def test_scatter_mul_at_repeated_indices(updates, gradient):
    def scattered(updates):
        return ops.scatter_mul(jnp.ones(2), np.array([[0], [0], [1]]), updates, ELEMENTWISE)

    assert gradient_of_sum(scattered, jnp.array(updates, float)) == gradient


@pytest.mark.slow(except_for=["(1, 3)-drop-max"])
@pytest.mark.parametrize("name", [*REDUCERS, "sub", "second"])
@pytest.mark.parametrize("mode", ["drop", "clip"])
@pytest.mark.parametrize("window", [(1, 3), (2, 3), (2, 2)], ids=str)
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
            target = np.s_[at : at + window[0], : window[1]]
            want[target] = reference(want[target], update)
    assert_close(run(x, updates), want)
    assert_matches_finite_differences(run, x, updates)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("add", [lax.add, custom_add])
def test_huge_scatter_indices_are_dropped(add):
    def scattered(updates):
        indices = np.array([[2**32 + 1], [-(2**32) + 1], [2]])
        return ops.scatter(jnp.zeros(3), indices, updates, add, ELEMENTWISE)

    assert scattered(jnp.ones(3)).tolist() == gradient_of_sum(scattered, jnp.ones(3)) == [0, 0, 1]


def test_scatter_and_gather_on_a_scalar():
    nowhere, fields = np.zeros((2, 0), int), ((), (), ())

    def run(x):
        copies = xla.xla_gather(x, nowhere, [], lax.GatherDimensionNumbers(*fields), False)
        return ops.scatter(x, nowhere, copies, lax.add, lax.ScatterDimensionNumbers(*fields))

    assert jax.value_and_grad(run)(2.0) == (6, 3)

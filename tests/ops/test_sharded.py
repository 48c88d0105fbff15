"""Sorts and windowed ops on sharded operands: lax's results, and the bytes that are sent."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

from flax_xla_ops import ops
from tests import helpers
from tests.helpers import normal
from tests.ops.sharding import checked_traffic, each_on_one_mesh

with_gradients = cache(helpers.with_gradients)  # so that each reference compiles once


WINDOW = (1, 3, 3, 1), (1, 2, 2, 1), "SAME"
KERNEL = normal(3, 3, 2, 4)


def conv(library, padding, x):
    numbers = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "feature_group_count": 2}
    return library.conv_general_dilated(x, KERNEL, (1, 1), padding, **numbers)


def window_max(x):
    return lax.reduce_window(x, -np.inf, lax.max, *WINDOW)


def window_sum(x):
    return lax.reduce_window(x, 0.0, lax.add, *WINDOW)


def max_pool_gradient(x):
    _, pull_back = jax.vjp(window_max, lax.stop_gradient(x))
    return pull_back(2 * x[:, ::2, ::2])[0]


def scatter_to_maxima(combine, x):
    source = 2 * lax.slice(x, [0] * 4, x.shape, WINDOW[1])
    return ops.select_and_scatter(x, lax.ge, *WINDOW, source, 0.0, combine)


SORTS = {
    "top_k": (lambda x: ops.top_k(x, 3, axis=1)[0], lambda x: lax.top_k(x, 3, axis=1)[0]),
    "sort": (partial(ops.sort, dimension=1), partial(lax.sort, dimension=1)),
    "sort_key_val": (lambda x: ops.sort_key_val(-x, x, 1)[1], lambda x: -lax.sort(-x, 1)),
    "sort_with": (lambda x: ops.sort_with([x], lax.gt, 1)[0], lambda x: -lax.sort(-x, 1)),
}
WINDOWS = {
    "max_pool": (lambda x: ops.max_pool(x, (3, 3), (2, 2), "SAME"), window_max),
    "min_pool": (lambda x: ops.min_pool(x, (3, 3), (2, 2), "SAME"), lambda x: -window_max(-x)),
    "avg_pool": (lambda x: ops.avg_pool(x, (3, 3), (2, 2), "SAME"), lambda x: window_sum(x) / 9),
    "reduce_window": (lambda x: ops.reduce_window(x, 0.0, lax.add, *WINDOW), window_sum),
    "grouped convolution": (partial(conv, ops, "SAME"), partial(conv, lax, "SAME")),
}
FOLDS = {
    "any reducer": (lambda x: ops.reduce_window(x, 0.0, lambda a, b: b + a, *WINDOW), window_sum),
    "select_and_scatter": (partial(scatter_to_maxima, lax.add), max_pool_gradient),
    "any combiner": (partial(scatter_to_maxima, lambda a, b: b + a), max_pool_gradient),
}
BY_EXAMPLE = SORTS | WINDOWS | FOLDS
IMAGES = normal(8, 8, 4, 4)


@pytest.mark.slow(except_for=["sort_key_val-mixed"])
@each_on_one_mesh(BY_EXAMPLE)
def test_examples_stay_on_their_devices(kind, name):
    steps = map(with_gradients, BY_EXAMPLE[name])
    sent = checked_traffic(*steps, [IMAGES], [P(("e", "d"))], kind)
    # A custom reducer pads with an element of the array.
    assert sent == ({"all-reduce": 4} if name == "any reducer" else {})


@pytest.mark.slow(except_for=["max_pool"])
@pytest.mark.parametrize("name", WINDOWS)
def test_windows_along_an_explicit_height_exchange_only_halos(name):
    steps = map(with_gradients, WINDOWS[name])
    sent = checked_traffic(*steps, [IMAGES], [P("d", "e")], "explicit")
    assert set(sent) == {"collective-permute"}


def test_a_convolution_may_leave_a_height_that_no_longer_divides():
    steps = (with_gradients(partial(conv, library, "VALID")) for library in (ops, lax))
    checked_traffic(*steps, [IMAGES], [P("d", "e")], "explicit")


@pytest.mark.slow(except_for=["sort_key_val-mixed"])
@each_on_one_mesh(SORTS)
def test_sorting_along_a_sharded_dimension(name, kind):
    checked_traffic(*map(with_gradients, SORTS[name]), [IMAGES], [P("d", "e")], kind)


PARTLY_MANUAL = {
    "sort": SORTS["sort"],
    "select_and_scatter": FOLDS["select_and_scatter"],
    "slice": (lambda x: ops.dynamic_slice(x, (0, 3, 0, 0), (len(x), 2, 4, 4)), lambda x: x[:, 3:5]),
    "einsum": [lambda x, m=m: m.einsum("nhwc,nhwd->ncd", x, x) for m in (ops, jnp)],
}


@pytest.mark.slow(except_for=["sort"])
@pytest.mark.parametrize("name", PARTLY_MANUAL)
def test_gradients_where_shard_map_leaves_an_axis_explicit(name):
    ours, reference = PARTLY_MANUAL[name]

    def mapped(x):
        return jax.shard_map(ours, in_specs=P("d"), out_specs=P("d"), axis_names={"d"})(x)

    checked_traffic(*map(with_gradients, (mapped, reference)), [IMAGES], [P("d", "e")], "explicit")

"""``sum_each``, ``broadcast_each`` and ``add_bias`` under each transformation."""

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import jet

from flax_xla_ops.ops._sums import add_bias, broadcast_each, sum_each
from tests.helpers import (
    AXIS_TYPES,
    assert_close,
    assert_matches_finite_differences,
    mesh_of,
    normal,
    traffic,
    with_gradients,
)


def ours(x, y, bias):
    first, second = broadcast_each(sum_each([x * x, y], (0, 1)), x, (0, 1))
    return add_bias(first * x + second, bias)


def stock(x, y, bias):
    return (x * x).sum((0, 1)) * x + y.sum((0, 1)) + bias[None, None]


OPERANDS = normal(4, 3, 8), normal(4, 3, 8, seed=1), normal(8)


def test_derivatives_match_finite_differences():
    assert_matches_finite_differences(ours, *OPERANDS, order=2)


@pytest.mark.parametrize("axes", [(0, None, None), (None, 2, None), (None, None, 0), (3, 1, 1)])
def test_vmap(axes):
    pairs = zip(OPERANDS, axes, strict=True)
    operands = [x if axis is None else jnp.stack([x, 2 * x], axis) for x, axis in pairs]
    assert_close(*(with_gradients(jax.vmap(f, axes))(*operands) for f in (ours, stock)))


def test_jet():
    series = [(x, 2 * x) for x in OPERANDS]
    assert_close(*(jet.jet(f, OPERANDS, series) for f in (ours, stock)))


@pytest.mark.parametrize("kind", AXIS_TYPES)
def test_only_sums_pass_between_devices(kind):
    want, step = with_gradients(stock)(*OPERANDS), jax.jit(with_gradients(ours))
    with mesh_of(kind):
        x, y = jax.device_put(OPERANDS[:2], jax.P("d"))
        assert_close(step(x, y, OPERANDS[2]), want)
        sent = traffic(step, x, y, OPERANDS[2])
    assert sent.keys() == {"all-reduce"}
    assert sent["all-reduce"] <= 5 * OPERANDS[2].nbytes

"""``dot_product_attention``, against ``jax.nn``'s."""

import inspect
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import P

from flax_xla_ops import ops
from tests.helpers import assert_close, mesh_of, normal, temporary_bytes, traffic, with_gradients


@pytest.mark.slow
@settings(max_examples=settings().max_examples // 2)
@given(st.data())
def test_attention_matches_stock(data):
    def pick(*values):
        return data.draw(st.sampled_from(values))

    queries, keys, groups = pick(257, 1, 700, 40), pick(700, 257, 3), pick(2, 1, 4)
    scores = [pick(size, 1) for size in (2, 4, queries, keys)]
    arrays = [normal(2, queries, 4, 3), *(normal(2, keys, groups, 3, seed=i) for i in (1, 2))]
    arrays += [normal(*scores)] * pick(1, 0)
    options = {
        "mask": pick(None, normal(*scores, seed=3) > 0),
        "is_causal": pick(True, False),
        "local_window_size": pick(None, (5, 2), 200),
        "scale": pick(None, 0.3),
        "query_seq_lengths": pick(None, np.int32([queries, queries // 2])),
        "key_value_seq_lengths": pick(None, np.int32([0, keys - 1])),
    }
    ours, stock = (partial(m.dot_product_attention, **options) for m in (ops, jax.nn))
    got, want = (jax.jit(with_gradients(f))(*arrays) for f in (ours, stock))
    if 1 in scores[3:] and len(arrays) == 4:  # its gradient is 0 but for rounding
        got, want = (got[0], got[1][:3]), (want[0], want[1][:3])
    for a, b in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        if b.any():
            assert_close(a, b, 2e-5)
        else:  # a query that sees one key has no gradient, so there is no scale to be relative to
            np.testing.assert_allclose(a, b, rtol=0, atol=2e-6, strict=True)


@pytest.mark.slow(except_for=["-10000.0"])
@pytest.mark.parametrize("low", [-1e4, -1e9, np.finfo("float32").min])
def test_a_bias_that_hides_a_whole_row(low):
    real = np.arange(150) < 100
    bias = np.where(real[:, None] & real, 0, low).astype("float32")
    arrays = [normal(1, 150, 1, 4, seed=i).round() for i in range(3)]  # so the scores are exact
    runs = (with_gradients(partial(m.dot_product_attention, bias=bias)) for m in (ops, jax.nn))
    assert_close(*(jax.jit(run)(*arrays) for run in runs))


def test_attention_without_a_batch_with_its_residual():
    x = normal(200, 2, 4)
    run = partial(ops.dot_product_attention, x, x, x, is_causal=True, return_residual=True)
    assert_close(run(), run(implementation="xla"))
    ours, stock = (inspect.signature(m.dot_product_attention).parameters for m in (ops, jax.nn))
    assert [(p.name, p.default) for p in ours.values()] == [
        (p.name, p.default) for p in stock.values()
    ]


def test_attention_sums_bfloat16_gradients_in_float32():
    x = jnp.ones((1, 40_000, 1, 1), "bfloat16")
    y, pull_back = jax.vjp(lambda value: ops.dot_product_attention(x, x[:, :1], value), x[:, :1])
    assert pull_back(y)[0].item() == jnp.bfloat16(40_000)


def causal_attention(x):
    return ops.dot_product_attention(x, x, x, is_causal=True)


def test_never_holds_all_scores():
    assert temporary_bytes(causal_attention, (1, 4096, 1, 8)) < 4 * 4096**2 / 4


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_nothing_is_gathered_on_a_mesh(kind):
    with mesh_of(kind, d=2, e=2):
        x = jax.device_put(normal(2, 300, 2, 4), P("d", None, "e"))
        assert traffic(lambda x: jax.vjp(causal_attention, x)[1](x), x) == {}


X = jnp.ones((2, 3, 4, 5))
MISTAKES = {
    "groups divide the heads": lambda: ops.dot_product_attention(X, X[:, :, :3], X[:, :, :3]),
    "Pass one float dtype": lambda: ops.dot_product_attention(X, X, X.astype("bfloat16")),
    r"broadcast to \(2, 4, 3, 3\)": lambda: ops.dot_product_attention(X, X, X, X),
    "Pass booleans": lambda: ops.dot_product_attention(X, X, X, mask=jnp.ones(3)),
    "Pass 2 integers": lambda: ops.dot_product_attention(X, X, X, query_seq_lengths=3),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    with pytest.raises(ValueError, match=message):
        MISTAKES[message]()

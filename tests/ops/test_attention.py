"""Blockwise attention, the fused loss and int8 products, against stock JAX, Optax and NumPy."""

import inspect
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import P

from flax_xla_ops import linen, nnx, ops
from tests.helpers import assert_close, compiled, mesh_of, normal, traffic, with_gradients


@settings(max_examples=settings().max_examples // 2)
@given(st.data())
def test_attention_is_stocks(data):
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
    assert_close(got, want, 2e-5)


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


def test_attention_sums_narrow_gradients_wide():
    x = jnp.ones((1, 40_000, 1, 1), "bfloat16")
    y, pull_back = jax.vjp(lambda value: ops.dot_product_attention(x, x[:, :1], value), x[:, :1])
    assert pull_back(y)[0].item() == jnp.bfloat16(40_000)


def temporary_bytes(f, *shapes):
    step = compiled(with_gradients(f), *(jax.ShapeDtypeStruct(s, "float32") for s in shapes))
    return step.memory_analysis().temp_size_in_bytes


def test_neither_scores_nor_logits_are_ever_whole():
    def attention(x):
        return ops.dot_product_attention(x, x, x, is_causal=True)

    assert temporary_bytes(attention, (1, 4096, 1, 8)) < 4 * 4096**2 / 4
    for reduction in "none", "mean":
        loss = partial(ops.linear_cross_entropy, labels=np.zeros(8192, int), reduction=reduction)
        assert temporary_bytes(loss, (8192, 8), (8, 8192)) < 4 * 8192**2 / 4


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_nothing_is_gathered_on_a_mesh(kind):
    def attention(x):
        return ops.dot_product_attention(x, x, x, is_causal=True)

    def loss(x, kernel, labels):
        return ops.linear_cross_entropy(x, kernel, labels, reduction="mean")

    with mesh_of(kind, d=2, e=2):
        x = jax.device_put(normal(2, 300, 2, 4), P("d", None, "e"))
        assert traffic(lambda x: jax.vjp(attention, x)[1](x), x) == {}
        x, labels = jax.device_put((normal(4, 256, 4), np.zeros((4, 256), int)), P("d"))
        kernel = jax.device_put(normal(4, 4096), P())
        assert traffic(jax.grad(loss, (0, 1)), x, kernel, labels).keys() == {"all-reduce"}


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize(
    ("shape", "dtype"), [((3, 201), "float32"), ((), "float32"), ((5,), "bfloat16")]
)
def test_cross_entropy_is_optaxs(reduction, shape, dtype):
    labels = np.random.default_rng(0).integers(-1000, 5000, shape)

    def stock(x, kernel, bias):
        logits = jnp.dot(x, kernel.astype(dtype), preferred_element_type="float32") + bias
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels) * (labels >= 0)
        count = (labels >= 0).sum()
        return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / count}[reduction]

    def ours(x, kernel, bias):
        return ops.linear_cross_entropy(x, kernel, labels, bias, reduction=reduction)

    arrays = normal(*shape, 6, dtype=dtype), normal(6, 5000), normal(5000) + 50
    got, want = (jax.jit(with_gradients(f))(*arrays) for f in (ours, stock))
    assert_close(got, want, 1e-5 if dtype == "float32" else 2**-6)


def test_padding_counts_for_nothing_and_a_stray_label_shows():
    x, kernel = jnp.array([[1.0], [jnp.nan]]), jnp.ones((1, 3))
    mean = partial(ops.linear_cross_entropy, x, reduction="mean")
    loss, gradient = jax.value_and_grad(mean)(kernel, jnp.array([0, -100]))
    assert_close((loss, gradient), (jnp.log(3.0), jnp.array([[-2, 1, 1]]) / 3))
    assert mean(kernel, jnp.array([-1, -1])) == 0
    assert jnp.isnan(mean(kernel, jnp.array([3, -1])))


def rounded(x, axis):
    step = np.abs(x).max(axis, keepdims=True) / np.float32(127)
    return np.rint(x / step).astype("float64") * step


@pytest.mark.parametrize("mesh", [{"d": 1}, {"d": 4}], ids=str)
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_int8_rounds_all_three_products(kind, mesh):
    x, w, g = normal(2, 8, 5), normal(2, 5, 7), normal(2, 8, 7, seed=1)
    want = (
        rounded(x, 2) @ rounded(w, 1),
        (rounded(g, 2) @ rounded(w, 2).mT, rounded(x, 1).mT @ rounded(g, 1)),
    )
    numbers = (((1,), (0,)), ((), ()))
    for product in (
        partial(ops.einsum, "bij,bjk->bik", quantize="int8"),
        jax.vmap(partial(ops.dot_general, dimension_numbers=numbers, quantize="int8")),
    ):
        with mesh_of(kind, **mesh):
            got = jax.jit(with_gradients(product))(*jax.device_put((x, w), (P(None, "d"), P())))
        assert_close(got, jax.tree.map(np.float32, want))


def test_int8_under_other_transformations():
    x, w = normal(4, 5), normal(5, 3)
    product = partial(ops.einsum, "ij,jk->ik", quantize="int8")
    assert_close(jax.jvp(partial(product, x), [w], [-w])[1], -product(x, w))
    hessians = (jax.hessian(lambda w, f=f: (f(x, w) ** 2).sum())(w) for f in (product, jnp.dot))
    assert_close(*hessians, 0.02)
    exported = jax.export.export(jax.jit(product), platforms=["cuda"])(x, w)
    assert "xi8>" in exported.mlir_module()
    with mesh_of():
        mapped = jax.shard_map(product, in_specs=(P("d"), P()), out_specs=P("d"))
        assert_close(jax.jit(with_gradients(mapped))(x, w), with_gradients(jnp.dot)(x, w), 0.02)


def test_int8_neither_overflows_nor_hides_nan():
    ones = jnp.ones(300_000)
    assert ops.einsum("i,i", ones, ones, quantize="int8") == pytest.approx(300_000)
    x = jnp.array([[0, 0], [jnp.nan, 1], [jnp.inf, 1], [1e-30, 1e-30]])
    y = ops.einsum("ij,j", x, ones[:2], quantize="int8")
    assert not jnp.isfinite(y[1:3]).any()
    np.testing.assert_allclose(y[::3], [0, 2e-30], rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "of_nnx", "of_linen"),
    [
        ("Linear Dense", (4, 3), (3,)),
        ("LinearGeneral DenseGeneral", (4, 3), (3,)),
        ("Einsum", ("ab,bc->ac", (4, 3)), ((4, 3), "ab,bc->ac")),
        ("RowParallelLinear", (4, 3), (3,)),
        ("MultiHeadAttention", (2, 4), (2,)),
    ],
)
def test_layers_quantize(name, of_nnx, of_linen):
    def with_nnx(x):
        layer = getattr(nnx, name.split()[0])(*of_nnx, quantize="int8", rngs=nnx.Rngs(0))
        return layer(x, **{"decode": False} if "Attention" in name else {})

    def with_linen(x):
        return getattr(linen, name.split()[-1])(*of_linen, quantize="int8").init_with_output(key, x)

    key = jax.random.key(0)
    for run in with_nnx, with_linen:
        count = str(jax.make_jaxpr(run)(normal(2, 4))).count("int8_dot_general")
        assert count == (4 if "Attention" in name else 1)


X = jnp.ones((2, 3, 4, 5))
MISTAKES = {
    "groups divide the heads": lambda: ops.dot_product_attention(X, X[:, :, :3], X[:, :, :3]),
    "Pass one float dtype": lambda: ops.dot_product_attention(X, X, X.astype("bfloat16")),
    r"broadcast to \(2, 4, 3, 3\)": lambda: ops.dot_product_attention(X, X, X, X),
    "Pass booleans": lambda: ops.dot_product_attention(X, X, X, mask=jnp.ones(3)),
    "Pass 2 integers": lambda: ops.dot_product_attention(X, X, X, query_seq_lengths=3),
    "have shapes": lambda: ops.linear_cross_entropy(X, X[0, 0], X[..., 0].astype(int)),
    "Pass floats and integers": lambda: ops.linear_cross_entropy(X, X[0, 0].T, X[..., 0]),
    "reduction is 'max'": lambda: ops.linear_cross_entropy(X, X, X, reduction="max"),
    "quantize is 'int4'": lambda: ops.einsum("...,...", X, X, quantize="int4"),
    "Pass real floats": lambda: ops.einsum("...,...", X, X * 1j, quantize="int8"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    with pytest.raises(ValueError, match=message):
        MISTAKES[message]()

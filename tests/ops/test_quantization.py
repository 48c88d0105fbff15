"""``quantize="int8"``, against rounding in NumPy."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from flax_xla_ops import linen, nnx, ops
from tests.helpers import assert_close, mesh_of, normal, with_gradients


def round_to_int8(x, axis):
    step = np.abs(x).max(axis, keepdims=True) / np.float32(127)
    return np.rint(x / step).astype("float64") * step


@pytest.mark.slow(except_for=["explicit-{'d': 4}"])
@pytest.mark.parametrize("mesh", [{"d": 1}, {"d": 4}], ids=str)
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_int8_rounds_all_three_matmuls(kind, mesh):
    x, w, g = normal(2, 8, 5), normal(2, 5, 7), normal(2, 8, 7, seed=1)
    want = (
        round_to_int8(x, 2) @ round_to_int8(w, 1),
        (
            round_to_int8(g, 2) @ round_to_int8(w, 2).mT,
            round_to_int8(x, 1).mT @ round_to_int8(g, 1),
        ),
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
    "quantize is 'int4'": lambda: ops.einsum("...,...", X, X, quantize="int4"),
    "Pass real floats": lambda: ops.einsum("...,...", X, X * 1j, quantize="int8"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    with pytest.raises(ValueError, match=message):
        MISTAKES[message]()

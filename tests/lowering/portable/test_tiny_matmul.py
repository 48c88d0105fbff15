"""Batches of tiny matrices, against NumPy and stock JAX."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import P

from flax_xla_ops import accelerate, ops
from tests.helpers import assert_close, compiled, mesh_of, normal, traffic, with_gradients

matmul = partial(ops.einsum, "bij,bjk->bik")


@pytest.mark.slow
@given(st.data())
def test_any_order_of_dimensions(data):
    sizes = {
        "a": 4,
        "b": 8,
        "i": 2,
        "j": data.draw(st.sampled_from((2, 5))),
        "k": 6,
        "s": 2,
        "t": 3,
    }
    left, right, result = (
        "".join(data.draw(st.permutations(labels))) for labels in ("abijst", "abkst", "abijk")
    )
    arrays = [normal(*map(sizes.get, labels), seed=len(labels)) for labels in (left, right)]
    ours, stock = (
        with_gradients(partial(m.einsum, f"{left},{right}->{result}")) for m in (ops, jnp)
    )
    step = compiled(ours, *arrays)
    assert " dot(" not in step.as_text()
    assert_close(step(*arrays), jax.jit(stock)(*arrays))


@pytest.mark.parametrize(
    ("dtype", "preferred"),
    [("bfloat16", None), ("float16", "float32"), ("int8", "int32"), ("complex64", None)],
)
def test_dtypes(dtype, preferred):
    a, b = (np.round(20 * normal(40, 4, 4, seed=seed)) for seed in (0, 1))
    got = matmul(jnp.asarray(a, dtype), jnp.asarray(b, dtype), preferred_element_type=preferred)
    np.testing.assert_array_equal(got, jnp.asarray(a @ b).astype(preferred or dtype), strict=True)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_sharded_batch_sends_nothing(kind):
    x = normal(64, 4, 4)
    with mesh_of(kind, d=2):
        placed = jax.device_put(x, P("d"))
        assert traffic(lambda x: jax.vjp(matmul, x, x)[1](x), placed) == {}
        assert_close(matmul(placed, placed), x @ x)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_other_platforms_get_the_matmuls_of_lax(platform):
    x = normal(64, 4, 4)
    exported = jax.export.export(jax.jit(with_gradients(matmul)), platforms=[platform])(x, x)
    assert exported.mlir_module().count("stablehlo.dot_general") == 3


def test_accelerate_swaps_only_tiny_matmuls():
    def stock(x, w):
        return (x @ x.mT).reshape(-1, 16) @ w

    fast, arrays = accelerate(with_gradients(stock)), (normal(64, 4, 4), normal(16, 16))
    assert sum(entry.count for entry in fast.report(*arrays).swapped) == 3
    assert_close(fast(*arrays), with_gradients(stock)(*arrays))

"""``einsum`` and ``dot_general`` on sharded operands, and their signatures."""

import inspect
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax

from flax_xla_ops import ops, xla
from tests.helpers import assert_close, normal, traffic, with_gradients
from tests.ops.sharding import eight_devices

MATMUL_NUMBERS = (((1,), (0,)), ((), ()))
matmul = partial(ops.dot_general, dimension_numbers=MATMUL_NUMBERS)
CONTRACTIONS = {
    "data parallel": (matmul, "ab,bc", [P("d"), P()], P("d", None)),
    "one axis on both results": (matmul, "ab,bc", [P("d"), P(None, "d")], P("d", None)),
    "tensor parallel": (None, "ab,bc->ac", [P("d", "e"), P("e")], P("d", None)),
    "contracting dimensions differ": (None, "ab,bc->ca", [P(None, "d"), P("e", "d")], P("d", None)),
    "batches differ": (None, "...b,...b", [P("d"), P("e")], P("d")),
    "three operands": (None, "ab,bc,cd->ad", [P("d"), P(None, "e"), P("e")], P("d", None)),
    "a diagonal": (None, "aa,ab->b", [P("d"), P(None, "e")], P("e")),
    "made outside the mesh": (matmul, "ab,bc", [P("d", "e"), None], P("d", None)),
    "lists of labels": (
        lambda a, b: ops.einsum(a, [0, 1], b, [1, 2], [2, 0]),
        "ab,bc->ca",
        [P("d", "e"), P("e")],
        P(None, "d"),
    ),
    "xla_dot": (
        lambda a, b: xla.xla_dot(a, b, MATMUL_NUMBERS, b""),
        "ab,bc",
        [P(None, "e"), P("e", "d")],
        P(None, "d"),
    ),
    "xla_dot_v2": (
        lambda a, b: xla.xla_dot_v2(a, b, MATMUL_NUMBERS, b"", "float32"),
        "ab,bc",
        [P("e"), P(None, "e")],
        P("e", None),
    ),
    "xla_einsum": (partial(xla.xla_einsum, equation="ab,ab->b"), "ab,ab->b", [P("d")] * 2, P(None)),
}


@pytest.mark.slow(except_for=["data parallel"])
@pytest.mark.parametrize("name", CONTRACTIONS)
def test_gradients_arrive_in_their_operands_sharding(name):
    def derivatives(f, *arrays):
        every = range(len(arrays))
        first = jax.grad(lambda *xs: (f(*xs) ** 2).sum(), every)
        second = jax.grad(lambda *xs: sum((g**2).sum() for g in first(*xs)), every)
        return f(*arrays), first(*arrays), second(*arrays)

    ours, equation, specs, result = CONTRACTIONS[name]
    arrays = [normal(8, 8, seed=seed) for seed in range(len(specs))]
    want = jax.jit(partial(derivatives, partial(jnp.einsum, equation)))(*arrays)
    with eight_devices("explicit"):
        placed = [
            x if s is None else jax.device_put(x, s) for x, s in zip(arrays, specs, strict=True)
        ]
        got = jax.jit(partial(derivatives, ours or partial(ops.einsum, equation)))(*placed)
    assert_close(got, want)
    assert got[0].sharding.spec == result
    for gradients in got[1:]:
        for gradient, x in zip(gradients, placed, strict=True):
            assert jax.typeof(gradient).sharding.spec == jax.typeof(x).sharding.spec


@pytest.mark.parametrize("kind", ["explicit", "mixed"])
def test_a_row_parallel_matmul_only_sums_its_result(kind):
    a, b = normal(8, 16), normal(16, 4)
    with eight_devices(kind):
        placed = jax.device_put((a, b), (P(None, "e"), P("e")))
    assert_close(matmul(*placed), a @ b)
    assert traffic(with_gradients(matmul), *placed) == {"all-reduce": (a @ b).nbytes}


def test_out_sharding_is_obeyed():
    with eight_devices("explicit"):
        a, b = jax.device_put((normal(8, 8), normal(8, 8)), (P(None, "e"), P("e")))
        for spec in P(None, "e"), P(None, None, unreduced={"e"}):
            assert jax.typeof(ops.einsum("ab,bc", a, b, out_sharding=spec)).sharding.spec == spec


def test_contractions_have_the_signatures_of_stock():
    for ours, stock in (ops.dot_general, lax.dot_general), (ops.einsum, jnp.einsum):
        *shared, added = inspect.signature(ours).parameters.values()
        assert (shared, added.name) == ([*inspect.signature(stock).parameters.values()], "quantize")

"""Our Linen dense and embedding layers against stock Flax."""

from functools import partial

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flax_xla_ops import linen
from tests.helpers import drawn, mesh_of
from tests.layers.helpers import KEY, WEIGHTS, case_id
from tests.linen.helpers import apply_per_shard, assert_layer_matches_stock, assert_matches_stock


@pytest.mark.slow(except_for=["Dense-(3,)-default"])
@pytest.mark.parametrize(
    ("name", "args", "options"),
    [
        ("Dense", (3,), {}),
        ("Dense", (3,), WEIGHTS | {"dtype": "bfloat16", "dot_general": jax.lax.dot_general}),
        ("DenseGeneral", ((2, 3),), WEIGHTS | {"axis": (-1, 2)}),
        ("DenseGeneral", (3,), WEIGHTS | {"batch_dims": (0,)}),
        ("Einsum", ((4, 2, 3), "...c,chd->...dh"), WEIGHTS),
        ("Einsum", ((4, 3), "abcd, de -> e"), {"use_bias": False, "kernel_init": drawn}),
    ],
    ids=case_id,
)
def test_matches_stock(name, args, options):
    assert_layer_matches_stock(name, args, options)


def test_einsum_needs_an_explicit_output():
    with mesh_of(), pytest.raises(ValueError, match="two operands"):
        jax.eval_shape(lambda: apply_per_shard(linen.Einsum((2,), "ab,b")))


@pytest.mark.parametrize("rows", [1, 5])
def test_embed(rows):
    ours, stock = (partial(nn.Embed, rows, 3, embedding_init=drawn) for nn in (linen, flax.linen))
    assert_matches_stock(ours, stock, np.array([[0, 4], [4, -1]]))


def test_embed_sums_its_gradient_in_float32():
    embed, ids = linen.Embed(2, 1, dtype="bfloat16"), jnp.zeros(1000, int)
    grads = jax.grad(lambda v: embed.apply(v, ids).astype("float32").sum())(embed.init(KEY, ids))
    assert grads["params"]["embedding"][0, 0] == 1000

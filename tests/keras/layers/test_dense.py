"""``Dense``, ``EinsumDense`` and ``Embedding``."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import sparse

from flax_xla_ops.keras import layers
from tests.helpers import assert_close, normal
from tests.keras.helpers import SEQUENCE, build_ours_and_stock


def test_embedding_passes_its_mask_on():
    embedded = layers.Embedding(5, 3, mask_zero=True)(jnp.array([[2, 0]]))
    assert_close(layers.GlobalAveragePooling1D()(embedded), embedded[:, 0])


@pytest.mark.slow(except_for=["Dense"])
@pytest.mark.parametrize(
    ("name", "args", "mode"),
    [
        ("Dense", (4,), "int4"),
        ("EinsumDense", ("abc,cd->abd", (None, 4)), "int8"),
        ("Embedding", (5, 4), "int8"),
    ],
    ids=["Dense", "EinsumDense", "Embedding"],
)
def test_quantizes_as_stock_does(name, args, mode):
    both = build_ours_and_stock(name, SEQUENCE, *args)
    for layer in both:
        layer.quantize(mode)
    assert_close(*(jax.jit(layer)(np.abs(normal(*SEQUENCE))) for layer in both))


def test_dense_takes_sparse_input():
    ours, stock = build_ours_and_stock("Dense", (2, 4), 3)
    x = sparse.BCOO((jnp.ones(1), jnp.array([[1, 2]])), shape=(2, 4))
    assert_close(jax.jit(ours)(x), jax.jit(stock)(x))

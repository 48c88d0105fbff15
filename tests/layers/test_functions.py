"""The functions that NNX and Linen both export."""

from functools import partial

import flax.nnx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flax_xla_ops import nnx
from tests.helpers import assert_close, normal, with_gradients


@pytest.mark.parametrize("approximate", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_gelu_matches_stock_and_saves_only_its_input(approximate, dtype):
    x = np.concatenate([3 * normal(500), [0, 50, -50, np.inf, np.nan]]).astype(jnp.dtype(dtype))
    ours, stock = (partial(m.gelu, approximate=approximate) for m in (nnx, flax.nnx))
    assert_close(jax.jit(with_gradients(ours))(x), jax.jit(with_gradients(stock))(x), 1e-6)
    assert sum(residual.nbytes for residual in jax.tree.leaves(jax.vjp(ours, x)[1])) == x.nbytes

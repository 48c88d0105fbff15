"""Our NNX embedding against stock Flax."""

import flax.nnx
import jax.numpy as jnp
import pytest

from flax_xla_ops import nnx
from tests.helpers import assert_close
from tests.layers.helpers import case_id


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("options", [{}, {"dtype": jnp.bfloat16}], ids=case_id)
def test_embed(rows, options):
    ids = jnp.array([[3, 0], [-1, 7]])

    def observe(library):
        layer = library.Embed(rows, 3, **options, rngs=nnx.Rngs(0))
        return nnx.state(layer), layer(ids), layer(ids[0])

    assert_close(observe(nnx), observe(flax.nnx), tolerance=0)


@pytest.mark.parametrize("param_dtype", ["float32", "bfloat16", "float16"])
def test_embed_sums_its_gradient_in_float32(param_dtype):
    layer = nnx.Embed(2, 1, dtype=jnp.bfloat16, param_dtype=param_dtype, rngs=nnx.Rngs(0))
    gradient = nnx.grad(lambda layer: layer(jnp.zeros(4000, int)).sum())(layer)
    assert gradient["embedding"][...].ravel().tolist() == [4000, 0]

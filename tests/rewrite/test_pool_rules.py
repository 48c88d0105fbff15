"""Window reductions and their gradients, as our pools."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from flax_xla_ops import accelerate
from tests.helpers import mesh_of
from tests.rewrite.helpers import X, assert_swapped, primitive_names


def test_an_average_pools_gradient_skips_the_dilation_zeros():
    gradient = accelerate(jax.grad(lambda x: nnx.avg_pool(x, (2,), (2,)).sum()))
    assert "pool_scatter" in primitive_names(jax.make_jaxpr(gradient)(X).jaxpr)


def test_nonzero_padding_is_not_folded():
    def f(x):
        return nnx.avg_pool(lax.pad(x, 1.0, [(0, 0, 0), (1, 1, 1), (0, 0, 0)]), (2,))

    assert_swapped(accelerate(f), f, X)


def test_low_precision_sums_do_not_saturate():
    assert accelerate(nnx.avg_pool)(jnp.ones((1, 32, 32, 1), "bfloat16"), (32, 32)).item() == 1


def test_pooling_gradient_along_a_sharded_axis():
    gradient = jax.grad(lambda x: nnx.max_pool(x, (3,), (1,), "SAME").sum())
    with mesh_of():
        x = jax.device_put(np.arange(8.0).reshape(1, 8, 1), jax.P(None, "d"))
        assert np.ravel(accelerate(gradient)(x)).tolist() == [0, 1, 1, 1, 1, 1, 1, 2]

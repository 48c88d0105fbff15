"""Bias gradients of low-precision layers, through NNX and Linen."""

import jax
import jax.numpy as jnp
import pytest

from flax_xla_ops import linen, nnx
from tests.layers.helpers import KEY, case_id


@pytest.mark.slow(except_for=["LinearGeneral-(1,1)-default"])
@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("Linear", (1, 1), {}),
        ("LinearGeneral", (1, 1), {}),
        ("Einsum", ("abc,cd->abd", (1, 1), (1,)), {}),
        ("Conv", (1, 1, 1), {}),
        ("ConvTranspose", (1, 1, 1), {}),
        ("MultiHeadAttention", (1, 1), {"decode": False}),
        ("ColumnParallelLinear", (1, 1), {}),
        ("BatchNorm", (1,), {"use_running_average": True}),
    ],
    ids=case_id,
)
def test_nnx_sums_a_bfloat16_bias_gradient_in_float32(name, arguments, options):
    layer = getattr(nnx, name)(*arguments, **options, dtype="bfloat16", rngs=nnx.Rngs(0))
    y, pull_back = jax.vjp(jax.jit(lambda layer: layer(jnp.ones((1024, 1, 1)))), layer)
    (grads,) = pull_back(jnp.ones_like(y))
    assert (y.dtype, getattr(grads, "out", grads).bias[...].item()) == (jnp.bfloat16, 1024)


@pytest.mark.slow(except_for=["Dense-(1,)"])
@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("Dense", (1,)),
        ("DenseGeneral", (1,)),
        ("Einsum", ((1, 1), "abc,cd->abd")),
        ("Conv", (1, (1,))),
        ("ConvTranspose", (1, (1,))),
        ("MultiHeadAttention", (1,)),
        ("RowParallelLinear", (1,)),
    ],
    ids=case_id,
)
def test_linen_sums_a_bfloat16_bias_gradient_in_float32(name, args):
    layer, x = getattr(linen, name)(*args, dtype="bfloat16"), jnp.ones((1024, 1, 1))
    y, pull_back = jax.vjp(jax.jit(lambda v: layer.apply(v, x)), jax.jit(layer.init)(KEY, x))
    grads = pull_back(jnp.ones_like(y))[0]["params"]
    assert (y.dtype, grads.get("out", grads)["bias"].item()) == (jnp.bfloat16, 1024)

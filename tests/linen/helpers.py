"""Comparing our Linen layers with stock Flax, on full arrays and on shards."""

from functools import partial

import flax.linen
import jax
import jax.numpy as jnp

from flax_xla_ops import linen
from tests.helpers import assert_close, drawn, normal
from tests.layers.helpers import AFFINE, KEY, ROWS, WEIGHTS
from tests.meshes import on

TRAINING = {"use_running_average": False, "momentum": 0.5}


class Parent(flax.linen.Module):
    """Gives ``make``'s layers their automatic names, on which their initial values depend."""

    make: object

    @flax.linen.compact
    def __call__(self, x, **options):
        return self.make()(x, **options)


def assert_matches_stock(ours, stock, x, mesh=None, tolerance=2e-5, **options):
    """Checks ``ours()`` on ``mesh`` against ``stock()`` on one device."""
    want = forward_and_backward(Parent(stock), x, options)
    with on(mesh):
        got = forward_and_backward(Parent(ours), x, options)
    assert_close(got[0], want[0], 0)
    assert_close(got[1], want[1], tolerance)


def assert_layer_matches_stock(name, args, options):
    ours, stock = (partial(getattr(nn, name), *args, **options) for nn in (linen, flax.linen))
    is_bfloat16 = "bfloat16" in [value for value in options.values() if isinstance(value, str)]
    assert_matches_stock(ours, stock, normal(2, 5, 6, 4), tolerance=2**-5 if is_bfloat16 else 2e-5)


@partial(jax.jit, static_argnums=0)
def forward_and_backward(model, x, options):
    """Returns the initial variables, and the output, gradients and updated statistics."""
    variables = model.init(KEY, x, **options)

    def forward(params, x):
        both = variables | {"params": params}
        return model.apply(both, x, **options, mutable="batch_stats", rngs={"dropout": KEY})

    y, pull_back, updates = jax.vjp(forward, variables.get("params", {}), x, has_aux=True)
    params, dx = pull_back(jnp.zeros_like(y) + normal(*y.shape, seed=1, dtype=y.dtype))
    return variables, (y, params, updates, dx if jnp.issubdtype(x.dtype, jnp.floating) else None)


def network(nn):
    return [
        nn.Conv(4, (3,), use_bias=False, kernel_init=drawn),
        nn.BatchNorm(**AFFINE, **TRAINING),
        nn.gelu,
        partial(nn.max_pool, window_shape=(2,), strides=(2,)),
        nn.ConvTranspose(4, (2,), (2,), **WEIGHTS),
        nn.LayerNorm(**AFFINE),
        nn.Einsum((4, 4), "abc,cd->abd", **WEIGHTS),
        nn.Dense(3, **WEIGHTS),
    ]


def chain(layers):
    def run(x):
        for layer in layers:
            x = layer(x)
        return x

    return run


def apply_per_shard(layer, **options):
    model, x = linen.PerShard(layer, ROWS, ROWS, **options), normal(8, 2)
    return model.apply(model.init(KEY, x), x, mutable=True, rngs={"dropout": KEY})

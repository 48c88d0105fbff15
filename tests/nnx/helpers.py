"""Comparing our NNX layers with stock Flax, on full arrays and on shards."""

import flax.nnx
import jax
import jax.numpy as jnp
import numpy as np

from flax_xla_ops import nnx
from tests.helpers import assert_close, normal, with_gradients
from tests.layers.helpers import ROWS, WEIGHTS
from tests.meshes import on

ATTENTION = WEIGHTS | {"decode": False}
NORMAL_AFFINE = {
    "scale_init": nnx.initializers.normal(1.0),
    "bias_init": nnx.initializers.normal(1.0),
}
X = normal(8, 2)


def assert_matches_stock(name, arguments, options, x, tolerance=1e-5, **call):
    """Checks that our layer has stock's initial state, outputs, gradients and final state."""

    def observe(library):
        layer = getattr(library, name)(*arguments, **options, rngs=nnx.Rngs(3))
        graph, params, rest = nnx.split(layer, nnx.Param, ...)
        step = with_gradients(lambda p, x: nnx.merge(graph, p, rest, copy=True)(x, **call))
        before = get_host_state(layer)
        derivatives = jax.jit(step)(params, x)
        return before, (derivatives, layer(x, **call), get_host_state(layer))

    ours, stock = observe(nnx), observe(flax.nnx)
    assert_close(ours[0], stock[0], tolerance=0)
    assert_close(ours[1], stock[1], tolerance)


def get_host_state(layer):
    keys, rest = nnx.state(layer, nnx.RngKey, ...)
    return jax.device_get((jax.tree.map(jax.random.key_data, keys), rest))


def assert_sharded_matches_stock(mesh, ours, stock, x, **options):
    """Checks ``ours()`` on ``mesh`` against ``stock()`` on one device."""
    want = forward_and_backward(stock(), x, **options)
    with on(mesh):
        assert_close(forward_and_backward(ours(), x, **options), want, 5e-5)


def forward_and_backward(model, x, **options):
    """Returns the output, the gradients and the updated statistics, as a flat list."""
    graph, params, rest = nnx.split(model, nnx.Param, ...)

    def run(params, rest, x, options):
        def forward(params, x):
            copy = nnx.merge(graph, params, rest, copy=True)
            return copy(x, **options), nnx.state(copy, nnx.BatchStat)

        y, pull_back, statistics = jax.vjp(forward, params, x, has_aux=True)
        return y, pull_back(jnp.zeros_like(y) + normal(*y.shape, seed=1, dtype=y.dtype)), statistics

    return jax.tree.leaves(jax.jit(run)(params, rest, x, options))


def run_per_shard(layer, x=X, in_specs=ROWS, out_specs=ROWS, **options):
    return nnx.PerShard(nnx.Sequential(*np.ravel([layer])), in_specs, out_specs, **options)(x)


def make_layer(layer, *args, **options):
    return layer(*args, **options, rngs=nnx.Rngs(0))


def find_first_equal_rows(rows):
    """Returns, for each row, the index of the first row that equals it."""
    rows = np.asarray(rows).tolist()
    return [rows.index(row) for row in rows]

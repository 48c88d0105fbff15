"""What the Keras tests share."""

import inspect

import jax
import keras
from jax import P

from flax_xla_ops.keras import layers
from tests.helpers import normal

SEQUENCE, IMAGE, VOLUME = (2, 7, 4), (2, 6, 5, 4), (2, 4, 3, 4, 2)
ROWS = P("d")


def cheap_normal(shape, dtype=None):
    """Initialises a weight. Keras's own initializers compile a random generator for each shape."""
    return normal(*shape, dtype=dtype or "float32")


def build_ours_and_stock(name, shape, *args, **options):
    """Returns our layer and the stock one, built from the same seed."""
    names = inspect.signature(getattr(keras.layers, name).__init__).parameters
    cheap = {n: cheap_normal for n in names if n.endswith("_initializer") and "variance" not in n}
    options, both = cheap | options, []
    for library in layers, keras.layers:
        keras.utils.set_random_seed(1)
        both.append(getattr(library, name)(*args, **options))
        both[-1].build(shape)
    return both


def run_training_step(layer, x, **kwargs):
    """Returns the output, the new state and the gradients, at random weights."""
    weights = [normal(*v.shape, seed=i) for i, v in enumerate(layer.trainable_variables)]
    state = [v.value for v in layer.non_trainable_variables]

    def forward(weights, x):
        pairs = zip(layer.trainable_variables, weights, strict=True)
        with keras.StatelessScope(pairs) as scope:
            y = layer(x, training=True, **kwargs)
        return y, [scope.get_current_value(v) for v in layer.non_trainable_variables]

    @jax.jit
    def step(weights, x):
        y, pull_back, updated = jax.vjp(forward, weights, x, has_aux=True)
        updated = [old if new is None else new for old, new in zip(state, updated, strict=True)]
        return y, updated, pull_back(normal(*y.shape, seed=9, dtype=y.dtype))

    return step(weights, x)


def distribution_scope(**sizes):
    """Returns the scope of a Keras distribution over four devices, with the batch on ``d``."""
    sizes = sizes or {"d": 4}
    mesh = keras.distribution.DeviceMesh(tuple(sizes.values()), list(sizes), jax.devices()[:4])
    if len(sizes) == 1:
        return keras.distribution.DataParallel(mesh).scope()
    layout_map = keras.distribution.LayoutMap(mesh)
    return keras.distribution.ModelParallel(layout_map=layout_map, batch_dim_name="d").scope()


def local_shape(x):
    return x.addressable_shards[0].data.shape

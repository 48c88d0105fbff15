"""``PerShard`` computes what its layer does on one device, or raises."""

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from jax import P

from flax_xla_ops import spmd
from flax_xla_ops.keras import layers
from tests.helpers import assert_close, mesh_of, normal
from tests.keras.helpers import (
    ROWS,
    cheap_normal,
    distribution_scope,
    local_shape,
    run_training_step,
)


def make_dense(units, library=layers, **options):
    return library.Dense(units, kernel_initializer=cheap_normal, **options)


def build(layer, shape):
    layer.build(shape)
    return layer


def trace_training_call(layer, x):
    """Traces a training call, which is enough to raise its errors."""

    def run(x):
        with keras.StatelessScope():
            return layer(x, training=True)

    return jax.eval_shape(run, x)


class AddReplicaId(keras.Layer):
    def __init__(self):
        super().__init__()
        self.replica_id = layers.ReplicaId()

    def call(self, x):
        return x + self.replica_id()


def test_per_shard_and_replica_id_under_a_distribution():
    with distribution_scope():
        x = keras.Input((1,))
        model = keras.Model(x, layers.PerShard(AddReplicaId(), ROWS, ROWS)(x))
        assert model.output.shape == (None, 1)
        y = jax.jit(model)(np.zeros((8, 1)))
    assert local_shape(y) == (2, 1)
    assert y.ravel().tolist() == [0, 0, 1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize(
    ("kind", "options"),
    [("auto", {}), ("explicit", {"renorm": True})],
    ids=["auto", "explicit_renorm"],
)
def test_an_uneven_batch_trains_as_on_one_device(kind, options):
    def block(library):
        return keras.Sequential([make_dense(3, library), library.BatchNormalization(**options)])

    x = normal(5, 2)
    want = run_training_step(build(block(keras.layers), x.shape), x)
    layer = build(layers.PerShard(block(layers), ROWS, ROWS), x.shape)
    with mesh_of(kind):
        got = run_training_step(layer, x)
    # The gradient of a bias before a normalisation is only rounding error.
    del got[2][0][1], want[2][0][1]
    assert_close(got, want)


def test_param_specs_split_weights_and_statistics():
    def block(library, *reduce):
        first, norm = make_dense(4, library, name="up"), library.BatchNormalization(name="norm")
        last = make_dense(2, library, name="down", use_bias=False)
        return keras.Sequential([first, norm, last, *reduce])

    x = normal(6, 2)
    want = run_training_step(build(block(keras.layers), x.shape), x)
    specs = {"up/kernel": P(None, "e"), "up/bias|norm": P("e"), "down/kernel": P("e")}
    total = layers.Lambda(lambda y: spmd.all_reduce(y, "e"))
    with mesh_of(d=2, e=2):
        layer = build(layers.PerShard(block(layers, total), ROWS, ROWS, param_specs=specs), x.shape)
        got = run_training_step(layer, x)
        with pytest.raises(ValueError, match="matches no weight"):
            trace_training_call(
                layers.PerShard(make_dense(2), ROWS, ROWS, param_specs={"gamma": P()}), x
            )
    del got[2][0][1], want[2][0][1]
    assert_close(got, want)


def test_masks_pass_in_and_out():
    def model(library, wrap):
        embedding = library.Embedding(4, 2, embeddings_initializer=cheap_normal, mask_zero=True)
        parts = [wrap(embedding), wrap(library.BatchNormalization())]
        return build(keras.Sequential([*parts, library.GlobalAveragePooling1D()]), (4, 3))

    ids = np.array([[1, 0, 0], [2, 3, 1], [3, 0, 0], [1, 2, 0]], "float32")
    want = run_training_step(model(keras.layers, lambda layer: layer), ids)
    ours = model(layers, lambda layer: layers.PerShard(layer, ROWS, ROWS))
    with mesh_of():
        assert_close(run_training_step(ours, ids), want)


def test_each_shard_and_each_call_draws_its_own_numbers():
    x = keras.Input((64,))
    kinds = [layers.Dropout(0.5), layers.GaussianNoise(1), layers.Dropout(0.5, (1, 64))]
    layer = layers.PerShard(keras.Model(x, [kind(x) for kind in kinds]), ROWS, ROWS)
    layer.build((4, 64))
    step = jax.jit(lambda state: layer.stateless_call([], state, jnp.ones((4, 64)), training=True))
    with distribution_scope():
        first, state = step([v.numpy() for v in layer.variables])
        second, _ = step(jax.device_get(state))
    distinct = [len(np.unique(np.vstack(both), axis=0)) for both in zip(first, second, strict=True)]
    assert distinct == [8, 8, 2]


@pytest.mark.parametrize(
    ("make", "spec", "message"),
    [
        (keras.layers.BatchNormalization, ROWS, "stock Keras's BatchNormalization"),
        (lambda: keras.layers.Dropout(0.5), ROWS, "stock Keras's Dropout"),
        (lambda: layers.MaxPooling1D(3, 1, "same"), P(None, "d"), "halo_exchange"),
        (
            lambda: layers.MaxPooling1D(3, 1, "same", "channels_first"),
            P(None, None, "d"),
            "halo_exchange",
        ),
        (lambda: make_dense(8, activity_regularizer="l2"), P(None, "d"), "adds a loss"),
    ],
    ids=["stock_batch_norm", "stock_dropout", "halo", "halo_channels_first", "added_loss"],
)
def test_layers_that_would_be_wrong_on_shards_raise(make, spec, message):
    layer = build(layers.PerShard(make(), spec, spec), (4, 8, 8))
    with mesh_of(), pytest.raises(ValueError, match=message):
        trace_training_call(layer, normal(4, 8, 8))


def test_a_custom_layer_can_hold_sharding_layers_with_an_unknown_batch():
    class Block(keras.Layer):
        def __init__(self):
            super().__init__()
            self.steps = [layers.Sharding(ROWS), layers.PerShard(AddReplicaId(), ROWS, ROWS)]

        def call(self, x):
            return self.steps[1](self.steps[0](x))

    with distribution_scope():
        assert Block()(keras.Input((3,))).shape == (None, 3)


def test_frozen_stock_layers_and_several_inputs_are_fine():
    frozen = keras.layers.BatchNormalization(trainable=False)
    a, b = keras.Input((2,)), keras.Input((2,))
    layer = layers.PerShard(keras.Model([a, b], {"y": frozen(a) + b}), (ROWS, P()), {"y": ROWS})
    with mesh_of():
        assert trace_training_call(layer, [normal(8, 2), normal(1, 2)])["y"].shape == (8, 2)


def test_fit_under_a_distribution_and_keras_files(tmp_path):
    def model(library, wrap, *after):
        first = library.Dense(2, kernel_initializer="ones", activity_regularizer="l2")
        inner = keras.Sequential([library.BatchNormalization(momentum=0.5), first])
        result = keras.Sequential([keras.Input((3,)), wrap(inner), *after])
        result.compile("sgd", "mse")
        history = result.fit(normal(8, 3), normal(8, 2), batch_size=4, shuffle=False, verbose=0)
        return result, np.float32(history.history["loss"])

    stock, want = model(keras.layers, lambda inner: inner)
    sharding = layers.Sharding(P(("d", "e"), P.UNCONSTRAINED), P("d"))
    with distribution_scope(d=2, e=2):
        options = {"param_specs": {"kernel": P()}, "batch_axes": "d"}
        ours, got = model(layers, lambda x: layers.PerShard(x, ROWS, ROWS, **options), sharding)
        assert_close((got, ours.get_weights()), (want, stock.get_weights()))
        ours.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras", compile=False)
    assert_close(loaded.get_weights(), ours.get_weights(), 0)
    assert (loaded.layers[1].spec, loaded.layers[1].grad_spec) == (sharding.spec, ROWS)
    for key in "in_specs", "out_specs", "param_specs", "batch_axes":
        assert loaded.layers[0].get_config()[key] == ours.layers[0].get_config()[key]

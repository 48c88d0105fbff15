"""The Keras layers for sharding, and the buffer."""

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from jax import P

from flax_xla_ops import spmd
from flax_xla_ops.keras import layers
from tests.helpers import assert_close, mesh_of, normal
from tests.keras.test_keras import drawn, training_step

ROWS = P("d")


def distributed(**sizes):
    sizes = sizes or {"d": 4}
    mesh = keras.distribution.DeviceMesh(tuple(sizes.values()), list(sizes), jax.devices()[:4])
    if len(sizes) == 1:
        return keras.distribution.DataParallel(mesh).scope()
    layout_map = keras.distribution.LayoutMap(mesh)
    return keras.distribution.ModelParallel(layout_map=layout_map, batch_dim_name="d").scope()


def dense(units, library=layers, **options):
    return library.Dense(units, kernel_initializer=drawn, **options)


def local_shape(x):
    return x.addressable_shards[0].data.shape


def built(layer, shape):
    layer.build(shape)
    return layer


def traced(layer, x):
    """Enough to raise what a training step would."""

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


def test_sharding_shards_under_a_distribution():
    layer, x = layers.Sharding(P("d", "e"), P(None, "d")), normal(4, 8)
    assert len(layer(x).addressable_shards) == 1
    with distributed(d=2, e=2):
        assert local_shape(layer(x)) == (2, 4)
        y, gradient = jax.jit(lambda x: (layer(x), jax.grad(lambda x: (layer(x) ** 2).sum())(x)))(x)
        assert (local_shape(y), local_shape(gradient)) == ((2, 4), (4, 4))
        with pytest.raises(ValueError, match="uneven"):
            layer(normal(3, 8))


def test_per_shard_and_replica_id_under_a_distribution():
    with distributed():
        x = keras.Input((1,))
        model = keras.Model(x, layers.PerShard(AddReplicaId(), ROWS, ROWS)(x))
        assert model.output.shape == (None, 1)
        y = jax.jit(model)(np.zeros((8, 1)))
    assert local_shape(y) == (2, 1)
    assert y.ravel().tolist() == [0, 0, 1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize(("kind", "options"), [("auto", {}), ("explicit", {"renorm": True})])
def test_an_uneven_batch_trains_as_on_one_device(kind, options):
    def block(library):
        return keras.Sequential([dense(3, library), library.BatchNormalization(**options)])

    x = normal(5, 2)
    want = training_step(built(block(keras.layers), x.shape), x)
    layer = built(layers.PerShard(block(layers), ROWS, ROWS), x.shape)
    with mesh_of(kind):
        got = training_step(layer, x)
    # Only rounding reaches a bias before a normalisation.
    del got[2][0][1], want[2][0][1]
    assert_close(got, want)


def test_param_specs_split_weights_and_statistics():
    def block(library, *reduce):
        first, norm = dense(4, library, name="up"), library.BatchNormalization(name="norm")
        last = dense(2, library, name="down", use_bias=False)
        return keras.Sequential([first, norm, last, *reduce])

    x = normal(6, 2)
    want = training_step(built(block(keras.layers), x.shape), x)
    specs = {"up/kernel": P(None, "e"), "up/bias|norm": P("e"), "down/kernel": P("e")}
    total = layers.Lambda(lambda y: spmd.all_reduce(y, "e"))
    with mesh_of(d=2, e=2):
        layer = built(layers.PerShard(block(layers, total), ROWS, ROWS, param_specs=specs), x.shape)
        got = training_step(layer, x)
        with pytest.raises(ValueError, match="matches no weight"):
            traced(layers.PerShard(dense(2), ROWS, ROWS, param_specs={"gamma": P()}), x)
    del got[2][0][1], want[2][0][1]
    assert_close(got, want)


def test_masks_pass_in_and_out():
    def model(library, wrap):
        embedding = library.Embedding(4, 2, embeddings_initializer=drawn, mask_zero=True)
        parts = [wrap(embedding), wrap(library.BatchNormalization())]
        return built(keras.Sequential([*parts, library.GlobalAveragePooling1D()]), (4, 3))

    ids = np.array([[1, 0, 0], [2, 3, 1], [3, 0, 0], [1, 2, 0]], "float32")
    want = training_step(model(keras.layers, lambda layer: layer), ids)
    ours = model(layers, lambda layer: layers.PerShard(layer, ROWS, ROWS))
    with mesh_of():
        assert_close(training_step(ours, ids), want)


def test_each_shard_and_each_call_draws_its_own_numbers():
    x = keras.Input((64,))
    kinds = [layers.Dropout(0.5), layers.GaussianNoise(1), layers.Dropout(0.5, (1, 64))]
    layer = layers.PerShard(keras.Model(x, [kind(x) for kind in kinds]), ROWS, ROWS)
    layer.build((4, 64))
    step = jax.jit(lambda state: layer.stateless_call([], state, jnp.ones((4, 64)), training=True))
    with distributed():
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
        (lambda: dense(8, activity_regularizer="l2"), P(None, "d"), "adds a loss"),
    ],
)
def test_per_shard_refuses_what_would_be_wrong(make, spec, message):
    layer = built(layers.PerShard(make(), spec, spec), (4, 8, 8))
    with mesh_of(), pytest.raises(ValueError, match=message):
        traced(layer, normal(4, 8, 8))


def test_a_custom_layer_can_hold_them_with_an_unknown_batch():
    class Block(keras.Layer):
        def __init__(self):
            super().__init__()
            self.steps = [layers.Sharding(ROWS), layers.PerShard(AddReplicaId(), ROWS, ROWS)]

        def call(self, x):
            return self.steps[1](self.steps[0](x))

    with distributed():
        assert Block()(keras.Input((3,))).shape == (None, 3)


def test_frozen_stock_layers_and_several_inputs_are_fine():
    frozen = keras.layers.BatchNormalization(trainable=False)
    a, b = keras.Input((2,)), keras.Input((2,))
    layer = layers.PerShard(keras.Model([a, b], {"y": frozen(a) + b}), (ROWS, P()), {"y": ROWS})
    with mesh_of():
        assert traced(layer, [normal(8, 2), normal(1, 2)])["y"].shape == (8, 2)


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
    with distributed(d=2, e=2):
        options = {"param_specs": {"kernel": P()}, "batch_axes": "d"}
        ours, got = model(layers, lambda x: layers.PerShard(x, ROWS, ROWS, **options), sharding)
        assert_close((got, ours.get_weights()), (want, stock.get_weights()))
        ours.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras", compile=False)
    assert_close(loaded.get_weights(), ours.get_weights(), 0)
    assert (loaded.layers[1].spec, loaded.layers[1].grad_spec) == (sharding.spec, ROWS)
    for key in "in_specs", "out_specs", "param_specs", "batch_axes":
        assert loaded.layers[0].get_config()[key] == ours.layers[0].get_config()[key]


def test_buffer_overflows_or_wraps(tmp_path):
    x = np.float32([[1, 2], [3, 4]])
    ring = layers.DynamicUpdateSlice((2, 3), 1, ring=True)
    model = keras.Sequential([keras.Input((2,)), ring])
    model(x)
    model.save(tmp_path / "m.keras")
    assert keras.saving.load_model(tmp_path / "m.keras")(x).tolist() == [[2, 2, 1], [4, 4, 3]]

    layer = layers.DynamicUpdateSlice((2, 3), 1)
    layer(x, lengths=np.array([2, 1]))
    with pytest.raises(IndexError, match="overflow"):
        layer(x)
    y, (_, _, overflowed) = jax.jit(layer.stateless_call)([], layer.get_weights(), x)
    np.testing.assert_array_equal(y, [[np.nan] * 3, [3, 3, 4]])
    assert overflowed.tolist() == [True, False]
    layer.reset_state()
    assert not any(weight.any() for weight in layer.get_weights())


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: layers.PerShard(x, ROWS, ROWS)])
def test_buffer_stays_split(wrap):
    with distributed():
        layer = layers.DynamicUpdateSlice((4, 3), 1, spec=ROWS)
        model = keras.Sequential([keras.Input((1,)), wrap(layer)])
        for value in 1, 2:
            y = model.predict_on_batch(np.full((4, 1), value, "float32"))
    assert y.tolist() == [[1, 2, 0]] * 4
    assert local_shape(layer.buffer.value) == (1, 3)

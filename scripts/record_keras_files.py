"""Saves ``.keras`` files that every later version must load, with their inputs and outputs.

tests/keras/test_released_files.py loads them. Never record an existing archive again: its worth is
that a released version wrote it. To add one, put that version first on the path:

    PYTHONPATH=<the release> KERAS_BACKEND=jax python scripts/record_keras_files.py <new>.zip

Keras does not compress its files, so they go into a compressed archive, byte for byte.
"""

import sys
import tempfile
import zipfile
from pathlib import Path

import jax
import keras
import numpy as np

import flax_xla_ops
from flax_xla_ops.keras import layers

RNG = np.random.default_rng(0)


def build_drop_in_model() -> keras.Model:
    """Returns a model that holds each replacement for a stock layer."""
    return keras.Sequential(
        [
            keras.Input((27,), dtype="int32"),
            layers.Embedding(5, 2),
            layers.Reshape((3, 3, 3, 2)),
            layers.Conv3DTranspose(2, 2),
            layers.MaxPooling3D(2, 1),
            layers.Conv3D(2, 2, padding="same", groups=2),
            layers.AveragePooling3D(2, 1, "same"),
            layers.Reshape((9, 3, 2)),
            layers.Conv2D(2, 2, activation="gelu"),
            layers.BatchNormalization(momentum=0.5),
            layers.Conv2DTranspose(2, 2, (1, 2)),
            layers.DepthwiseConv2D(2, depth_multiplier=2),
            layers.MaxPooling2D(2, 1),
            layers.SeparableConv2D(2, 2, padding="same"),
            layers.AveragePooling2D(2, 1, "same"),
            layers.Reshape((14, 2)),
            layers.Conv1D(3, 2, padding="causal", dilation_rate=2),
            layers.LayerNormalization(),
            layers.MaxPooling1D(2),
            layers.DepthwiseConv1D(2),
            layers.Conv1DTranspose(2, 2, 2),
            layers.SeparableConv1D(2, 3),
            layers.AveragePooling1D(2),
            layers.EinsumDense("abc,cd->abd", (None, 3), bias_axes="d"),
            layers.Activation("gelu"),
            layers.Dropout(0.25),
            layers.Dense(2),
        ]
    )


def build_sharded_model() -> keras.Model:
    """Returns a model that holds each layer with no stock counterpart, for mesh axes d and e."""
    x = keras.Input((3,))
    replica_id = keras.ops.cast(layers.ReplicaId(("d", "e"))(x), "float32")
    inner = keras.Model(x, layers.Dense(4, name="up")(x) + replica_id)
    param_specs = {"up/kernel": jax.P(None, "e"), "up/bias": jax.P("e")}
    return keras.Sequential(
        [
            keras.Input(batch_shape=(4, 3)),
            layers.Sharding(jax.P(("d", "e"), jax.P.UNCONSTRAINED), jax.P("d")),
            layers.PerShard(
                inner, jax.P("d"), jax.P("d", "e"), param_specs=param_specs, batch_axes="d"
            ),
            layers.DynamicUpdateSlice((4, 6), 1, ring=True, spec=jax.P("d")),
        ]
    )


def randomise_weights(model: keras.Model) -> None:
    """Replaces the zeros and ones too, which would hide a weight that failed to load."""
    for weight in model.trainable_weights:
        weight.assign(RNG.normal(size=weight.shape))


def save(model: keras.Model, inputs: np.ndarray, stem: Path) -> None:
    """Writes the model, then the state that it was saved in and what it computes from there."""
    model.save(stem.with_suffix(".keras"))
    variables = [*model.weights, *(model.optimizer.variables if model.compiled else [])]
    state = {f"variable_{i}": variable.numpy() for i, variable in enumerate(variables)}
    np.savez(stem, inputs=inputs, outputs=model.predict_on_batch(inputs), **state)


def record_drop_in_model(folder: Path) -> None:
    model, ids = build_drop_in_model(), RNG.integers(5, size=(4, 27), dtype="int32")
    randomise_weights(model)
    model.compile(keras.optimizers.Adam(0.01), "mse")
    model.train_on_batch(ids, RNG.normal(size=(4, 5, 2)))  # fills the optimizer's state
    save(model, ids, folder / "drop_in")


def record_sharded_model(folder: Path) -> None:
    mesh = keras.distribution.DeviceMesh((2, 2), ["d", "e"])
    layout_map = keras.distribution.LayoutMap(mesh)
    with keras.distribution.ModelParallel(layout_map=layout_map, batch_dim_name="d").scope():
        model = build_sharded_model()
        randomise_weights(model)
        earlier, inputs = RNG.normal(size=(2, 4, 3)).astype("float32")
        model.predict_on_batch(earlier)  # partly fills the buffer
        save(model, inputs, folder / "sharded")


def main(destination: str) -> None:
    jax.config.update("jax_num_cpu_devices", 4)
    keras.utils.set_random_seed(0)
    print(f"Recording with {flax_xla_ops.__file__} and Keras {keras.__version__}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        record_drop_in_model(folder)
        record_sharded_model(folder)
        with zipfile.ZipFile(destination, "x", zipfile.ZIP_DEFLATED, compresslevel=9) as archive:
            for file in sorted(folder.iterdir()):
                archive.write(file, file.name)


if __name__ == "__main__":
    main(sys.argv[1])

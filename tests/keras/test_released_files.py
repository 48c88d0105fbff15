"""``.keras`` files that version 0.1.0 saved still load, although they name modules that are gone.

scripts/record_keras_files.py wrote them. If a test here fails, fix the code, never the files.
"""

import re
import warnings
import zipfile
from pathlib import Path

import jax
import keras
import numpy as np
import pytest

from flax_xla_ops.keras import layers
from flax_xla_ops.keras._introspection import flatten_layers
from tests.helpers import assert_close
from tests.keras.helpers import distribution_scope, local_shape

ARCHIVE = Path(__file__).parent.parent / "data" / "keras_files_0.1.0.zip"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with zipfile.ZipFile(ARCHIVE) as archive:
        archive.extractall(folder)
    return folder


def read_class_names(file):
    """Returns the names of our classes in the file's config."""
    with zipfile.ZipFile(file) as archive:
        return set(re.findall(r'"flax_xla_ops>(\w+)"', archive.read("config.json").decode()))


def load_and_check(file):
    """Returns the file's model, once its classes, variables and outputs match the recording."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # Keras only warns if it skips the optimizer
        model = keras.saving.load_model(file)
    ours = {getattr(layers, name) for name in read_class_names(file)}
    classes = set(map(type, flatten_layers(model)))
    assert {cls for cls in classes if cls.__module__.startswith("flax_xla_ops.")} == ours

    recording = dict(np.load(file.with_suffix(".npz")))
    inputs, outputs = recording.pop("inputs"), recording.pop("outputs")
    variables = [*model.weights, *(model.optimizer.variables if model.compiled else [])]
    assert_close({f"variable_{i}": v.numpy() for i, v in enumerate(variables)}, recording, 0)
    assert_close(model.predict_on_batch(inputs), outputs)
    return model


def test_the_files_hold_all_27_released_classes(folder):
    assert len(set().union(*map(read_class_names, folder.glob("*.keras")))) == 27


def test_a_compiled_model_of_drop_in_layers_loads(folder):
    model = load_and_check(folder / "drop_in.keras")
    assert (type(model.optimizer), model.loss) == (keras.optimizers.Adam, "mse")
    assert model.optimizer.iterations.numpy() == 1


def test_a_sharded_model_loads_with_its_specs(folder):
    with distribution_scope(d=2, e=2):
        sharding, per_shard, buffer = load_and_check(folder / "sharded.keras").layers
    assert sharding.spec == jax.P(("d", "e"), jax.P.UNCONSTRAINED)
    assert sharding.grad_spec == buffer.spec == jax.P("d")
    assert per_shard.batch_axes == ("d",)
    assert local_shape(buffer.buffer.value) == (2, 6)

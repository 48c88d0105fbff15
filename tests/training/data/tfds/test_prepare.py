"""Finding sets by name, and preparing them."""

import threading
from importlib.util import find_spec

import pytest
import tensorflow_datasets as tfds
from filelock import FileLock

from flax_xla_ops.training.data import load_dataset
from tests.training.data.helpers import classes_by_shade
from tests.training.data.tfds.helpers import (
    classes_of,
    define_builder,
    image_examples,
    image_features,
    prepare_set,
)


@pytest.fixture(scope="session")  # TFDS refuses to register a name twice.
def registered_splits():
    """Registers a set named "tiny_set", and returns its splits for each test to fill."""
    splits = {}
    define_builder(image_features(), splits, skip_registration=False)
    return splits


def test_a_set_that_is_being_prepared_is_waited_for(tmp_path, registered_splits):
    registered_splits.update(train=image_examples(range(20)))
    found = []
    waiter = threading.Thread(
        target=lambda: found.append(load_dataset("tiny_set", task="classify", data_dir=tmp_path))
    )
    tfds.builder_cls("tiny_set")  # Imports the catalogue, which would outlast the wait.
    with FileLock(tmp_path / "tiny_set.lock"):
        waiter.start()
        waiter.join(0.5)
        assert waiter.is_alive()
        prepare_set(tmp_path, image_features(), {"train": image_examples(range(100, 110))})
    waiter.join()
    (data,) = found
    loaded = classes_by_shade(data, data.train) | classes_by_shade(data, data.test)
    assert loaded == classes_of(range(100, 110))


# TensorFlow cannot be hidden by setting sys.modules["tensorflow"] to None. TFDS takes that key to
# mean that it is loaded, and then imports it for every dtype that it has not yet cached.
@pytest.mark.skipif(find_spec("tensorflow") is not None, reason="TensorFlow is installed")
def test_a_set_that_needs_tensorflow_names_the_extra(tmp_path, registered_splits, capsys):
    # TFDS encodes an array as a PNG with TensorFlow.
    registered_splits.update(train=image_examples(range(20), stored_as="bytes"))
    with pytest.raises(ValueError, match=r"^Preparing tiny_set needs .*ops\[tensorflow\]'\.$"):
        load_dataset("tiny_set", task="classify", data_dir=tmp_path)
    assert not capsys.readouterr().out
    registered_splits.update(train=image_examples(range(20)))
    assert len(load_dataset("tiny_set", task="classify", data_dir=tmp_path).train) == 18


@pytest.mark.parametrize(
    ("name", "task", "message"),
    [
        ("fashon_mnist", "classify", "Did you mean 'fashion_mnist'"),
        ("notes/missing.txt", "text", "is no file, folder or TensorFlow Datasets name"),
        ("cifar10", "text", "a set of images"),
        ("imdb_reviews", "classify", "has no image"),
        ("imdb_reviews/unknown", "text", "unknown"),
        ("mnist", "segment", "cannot be read for the task 'segment'"),
    ],
    ids=["typo", "missing file", "images as text", "text as images", "unknown config", "segment"],
)
def test_errors_take_one_line_and_precede_any_download(tmp_path, name, task, message):
    with pytest.raises(ValueError, match=message) as error:
        load_dataset(name, task=task, data_dir=tmp_path)
    assert "\n" not in str(error.value)
    assert not list(tmp_path.iterdir())

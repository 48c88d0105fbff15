"""The scripts in ``examples/`` run on eight devices, and learn."""

import numpy as np
import pytest
import tensorflow_datasets as tfds

from examples import keras_data_parallel, linen_tensor_parallel, nnx_on_shards
from flax_xla_ops.training.data import fashion_mnist_sample
from tests.training.data.tfds.helpers import prepare_set


@pytest.mark.slow
def test_nnx_on_tfds_data(tmp_path):
    sample = fashion_mnist_sample()
    images, labels = sample.train.take(np.arange(128))
    features = {
        "image": tfds.features.Tensor(shape=(14, 14, 1), dtype=np.uint8, encoding="bytes"),
        "label": tfds.features.ClassLabel(names=sample.classes),
    }
    rows = [{"image": x[::2, ::2], "label": y} for x, y in zip(images, labels, strict=True)]
    losses = nnx_on_shards.main(prepare_set(tmp_path, features, {"train": rows}), steps=40)
    assert losses[-1] < 0.7 * losses[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "run",
    [lambda: linen_tensor_parallel.main(steps=20), lambda: keras_data_parallel.main(epochs=2)],
    ids=["linen", "keras"],
)
def test_other_frameworks(run):
    losses = run()
    assert losses[-1] < 0.7 * losses[0]

"""Invalid arguments to ``load_dataset``, and to the classes that it returns."""

import numpy as np
import pytest

from flax_xla_ops.training.data import Dataset, Examples, fashion_mnist_sample, load_dataset
from tests.training.data.helpers import numbered_examples


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Examples(np.zeros((2, 4, 4, 1)), np.zeros(2, int)), "images is float64"),
        (lambda: Examples(numbered_examples(2).images, np.zeros(3, int)), "Pass 2 integers"),
        (
            lambda: Dataset(numbered_examples(3), numbered_examples(2), ("a", "b")),
            "train has labels from 0 to 2",
        ),
        (lambda: Dataset(fashion_mnist_sample().test, numbered_examples(2)), "Make them alike"),
        (lambda: numbered_examples(2).batches(0, seed=0), "batch_size is 0"),
        (lambda: numbered_examples(2).batches(1, seed=-1), "seed is -1"),
        (
            lambda: numbered_examples(2).batches(1, seed=0, augment=["blur"]),
            "out of .'flip', 'shift'",
        ),
        (lambda: load_dataset("python-reference", task="classify"), "suits the task 'text'"),
        (lambda: load_dataset("python-reference", task="detect"), "task is 'detect'"),
        (lambda: load_dataset("python-reference", task="text", context=0), "context is 0"),
        (lambda: load_dataset("x", task="classify", image_size=(3, 0)), "image_size is"),
        (lambda: load_dataset("x", task="classify", channels=2), "channels is 2"),
        (lambda: load_dataset("./no such/folder", task="classify"), "is no file, folder or"),
        (lambda: load_dataset("", task="classify"), "is no file, folder or"),
    ],
    ids=[
        "float images",
        "label count",
        "label range",
        "unlike splits",
        "batch_size",
        "seed",
        "augment",
        "wrong task",
        "unknown task",
        "context",
        "image_size",
        "channels",
        "missing path",
        "empty name",
    ],
)
def test_invalid_arguments_are_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()

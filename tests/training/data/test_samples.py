"""The datasets that are built in."""

import subprocess
import sys
import threading

import numpy as np
import pytest

from flax_xla_ops.training.data import DEFAULT_DATASETS, load_dataset
from tests.training.data.helpers import concat_batches


@pytest.mark.parametrize("task", DEFAULT_DATASETS)
def test_default_dataset_has_the_promised_arrays(task):
    data = load_dataset(DEFAULT_DATASETS[task], task=task)
    shape, dtype, target_shape, count = {
        "classify": ((28, 28, 1), np.uint8, (), 10),
        "segment": ((32, 32, 1), np.uint8, (32, 32), 11),
        "text": ((64,), np.int32, (64,), 256),
    }[task]
    assert (data.task, data.shape) == (task, shape)
    assert (data.tokenizer.size if task == "text" else len(data.classes)) == count
    inputs, targets = next(data.train.batches(100, seed=0))
    assert (inputs.shape, inputs.dtype) == ((100, *shape), dtype)
    assert (targets.shape, targets.dtype) == ((100, *target_shape), np.int32)
    assert 0 <= targets.min() < targets.max() < count


@pytest.mark.slow
def test_another_process_agrees_and_imports_no_heavy_library():
    code = (
        "import sys; from flax_xla_ops.training.data import *;"
        "print([load_dataset(n, task=t).fingerprint for t, n in DEFAULT_DATASETS.items()],"
        "{'grain', 'tensorflow_datasets', 'tokenizers'} & set(sys.modules))"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    ours = [load_dataset(name, task=task).fingerprint for task, name in DEFAULT_DATASETS.items()]
    assert result.stdout == f"{ours} set()\n", result.stderr


def test_scene_masks_cover_exactly_the_garments():
    scenes = load_dataset("fashion-mnist-scenes", task="segment")
    images, masks = concat_batches(scenes.test.each_once(500))
    np.testing.assert_array_equal(masks > 0, images[..., 0] > 0)
    areas = dict(zip(scenes.classes, np.bincount(masks.ravel()), strict=True))
    assert areas["Background"] > areas["Coat"] > areas["Trouser"] > areas["Sandal"]


def test_samples_stream_at_a_pretrained_size_and_leave_no_threads():
    before = threading.enumerate()
    large = load_dataset("fashion-mnist-scenes", task="segment", image_size=224, channels=3)
    small = load_dataset("fashion-mnist-scenes", task="segment")
    (images, masks), (small_images, small_masks) = (
        concat_batches(data.train.batches(4, seed=1), 2) for data in (large, small)
    )
    assert set(threading.enumerate()) <= set(before)
    np.testing.assert_array_equal(masks, small_masks.repeat(7, 1).repeat(7, 2), strict=True)
    # The middle pixel of each block of 7x7 lies exactly on a pixel of the original.
    np.testing.assert_array_equal(images[:, 3::7, 3::7], small_images.repeat(3, -1), strict=True)


@pytest.mark.parametrize("task", DEFAULT_DATASETS)
def test_defaults_open_no_socket(task):
    concat_batches(load_dataset(DEFAULT_DATASETS[task], task=task).test.each_once(1), 1)

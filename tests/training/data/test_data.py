"""The order of batches, augmentation, and the datasets that are built in."""

import itertools
import subprocess
import sys
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flax_xla_ops.training.data import (
    DEFAULT_DATASETS,
    NO_LABEL,
    Dataset,
    Examples,
    fashion_mnist_sample,
    load_dataset,
)

seeds = st.integers(0, 2**64 - 1)


def numbered(count):
    """Noise, labelled with each image's own number."""
    images = np.random.default_rng(0).integers(256, size=(count, 5, 6, 3), dtype=np.uint8)
    return Examples(images, np.arange(count))


def joined(batches, count=None):
    """The inputs and the targets of the first ``count`` batches, end to end."""
    parts = list(itertools.islice(batches, count))
    batches.close()
    return tuple(np.concatenate(arrays) for arrays in zip(*parts, strict=True))


def assert_same(got, want):
    for got_array, want_array in zip(got, want, strict=True):
        np.testing.assert_array_equal(got_array, want_array, strict=True)


@given(count=st.integers(1, 200), batch_size=st.integers(8, 300), seed=seeds)
def test_each_epoch_holds_every_example_once(count, batch_size, seed):
    split = numbered(count)
    images, labels = joined(split.batches(batch_size, seed=seed), 3 * count // batch_size + 1)
    assert labels.dtype == np.int32
    np.testing.assert_array_equal(images, split.images[labels], strict=True)
    for epoch in labels[: 3 * count].reshape(3, count):
        assert sorted(epoch) == list(range(count))


def test_no_two_epochs_or_seeds_share_an_order():
    epochs = [joined(numbered(50).batches(50, seed=seed), 4)[1] for seed in range(4)]
    assert len(np.unique(np.reshape(epochs, (16, 50)), axis=0)) == 16


def test_shuffles_are_even_and_part_neighbours():
    count, epochs = 30, 3000
    orders = next(numbered(count).batches(count * epochs, seed=0))[1].reshape(epochs, count)
    # Chi-squared, by the degree of freedom: where an example lands, and what follows it.
    places = np.bincount((orders * count + np.arange(count)).ravel())
    pairs = np.bincount((orders[:, :-1] * count + orders[:, 1:]).ravel(), minlength=count**2)
    for seen in places, pairs[~np.eye(count, dtype=bool).ravel()]:
        assert seen.var() / seen.mean() < 1.2


@given(start=st.integers(0, 9), cuts=st.lists(st.integers(0, 12), max_size=3), seed=seeds)
def test_resumed_shares_make_up_the_unbroken_batch(start, cuts, seed):
    split, options = numbered(17), {"seed": seed, "augment": ("flip", "shift")}
    whole = next(itertools.islice(split.batches(12, **options), start, None))
    rows = itertools.starmap(slice, itertools.pairwise([0, *sorted(cuts), 12]))
    shares = [next(split.batches(12, start=start, rows=share, **options)) for share in rows]
    assert_same(map(np.concatenate, zip(*shares, strict=True)), whole)


def test_a_late_start_reads_only_its_own_rows():
    read = []

    class Watched(Examples):
        def take(self, indices):
            read.extend(indices)
            return super().take(indices)

    split = Watched(numbered(40).images, np.arange(40))
    _, labels = next(split.batches(8, seed=0, start=10**15, rows=slice(2, 5)))
    assert read == list(labels)
    assert len(read) == 3


@given(count=st.integers(1, 40), half=st.integers(1, 25))
def test_evaluation_counts_every_example_once(count, half):
    split = numbered(count)
    images, labels = joined(split.each_once(2 * half))
    assert list(labels) == [*range(count)] + [NO_LABEL] * (-count % (2 * half))
    np.testing.assert_array_equal(images[:count], split.images)
    _, second_halves = joined(split.each_once(2 * half, slice(half, None)))
    np.testing.assert_array_equal(second_halves, labels.reshape(-1, 2, half)[:, 1].ravel())
    assert list(split.labels) == list(range(count))


@pytest.mark.parametrize("augment", [["flip"], ["shift"], ["flip", "shift"]], ids=" ".join)
def test_augmentation_draws_every_move_and_moves_the_mask_too(augment):
    image = np.random.default_rng(0).integers(256, size=(6, 28, 3), dtype=np.uint8)
    down, across = (1, 2) if "shift" in augment else (0, 0)
    moves = set()
    for way in (1, -1) if "flip" in augment else (1,):
        padded = np.pad(image[:, ::way], [(down, down), (across, across), (0, 0)], "edge")
        for y, x in np.ndindex(2 * down + 1, 2 * across + 1):
            moves.add(padded[y : y + 6, x : x + 28].tobytes())
    split = Examples(image[None], image[None, :, :, 0])
    images, masks = next(split.batches(500, seed=0, augment=augment))
    assert {moved.tobytes() for moved in images} == moves
    np.testing.assert_array_equal(masks, images[..., 0].astype(np.int32), strict=True)


def test_fingerprint_follows_pixels_labels_and_classes():
    images, labels = numbered(4).images, np.array([0, 1, 0, 1])

    def fingerprint(images=images, labels=labels, classes="ab"):
        return Dataset(Examples(images, labels), numbered(2), tuple(classes)).fingerprint

    assert fingerprint() == fingerprint(np.asfortranarray(images), labels.astype(np.uint8))
    edited = images.copy()
    edited[3, 4, 5, 2] ^= 1
    others = fingerprint(edited), fingerprint(labels=1 - labels), fingerprint(classes="ba")
    assert len({fingerprint(), *others}) == 4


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
    images, masks = joined(scenes.test.each_once(500))
    np.testing.assert_array_equal(masks > 0, images[..., 0] > 0)
    areas = dict(zip(scenes.classes, np.bincount(masks.ravel()), strict=True))
    assert areas["Background"] > areas["Coat"] > areas["Trouser"] > areas["Sandal"]


def test_samples_stream_at_a_pretrained_size_and_leave_no_threads():
    before = threading.enumerate()
    large = load_dataset("fashion-mnist-scenes", task="segment", image_size=224, channels=3)
    small = load_dataset("fashion-mnist-scenes", task="segment")
    (images, masks), (small_images, small_masks) = (
        joined(data.train.batches(4, seed=1), 2) for data in (large, small)
    )
    assert set(threading.enumerate()) <= set(before)
    np.testing.assert_array_equal(masks, small_masks.repeat(7, 1).repeat(7, 2), strict=True)
    # The middle pixel of each block of 7x7 lies exactly on a pixel of the original.
    np.testing.assert_array_equal(images[:, 3::7, 3::7], small_images.repeat(3, -1), strict=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Examples(np.zeros((2, 4, 4, 1)), np.zeros(2, int)), "images is float64"),
        (lambda: Examples(numbered(2).images, np.zeros(3, int)), "Pass 2 integers"),
        (lambda: Dataset(numbered(3), numbered(2), ("a", "b")), "train has labels from 0 to 2"),
        (lambda: Dataset(fashion_mnist_sample().test, numbered(2)), "Make them alike"),
        (lambda: numbered(2).batches(0, seed=0), "batch_size is 0"),
        (lambda: numbered(2).batches(1, seed=-1), "seed is -1"),
        (lambda: numbered(2).batches(1, seed=0, augment=["blur"]), "out of .'flip', 'shift'"),
        (lambda: load_dataset("python-reference", task="classify"), "suits the task 'text'"),
        (lambda: load_dataset("python-reference", task="detect"), "task is 'detect'"),
        (lambda: load_dataset("python-reference", task="text", context=0), "context is 0"),
        (lambda: load_dataset("x", task="classify", image_size=(3, 0)), "image_size is"),
        (lambda: load_dataset("x", task="classify", channels=2), "channels is 2"),
        (lambda: load_dataset("./no such/folder", task="classify"), "is no file, folder or"),
        (lambda: load_dataset("", task="classify"), "is no file, folder or"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()

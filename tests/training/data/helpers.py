"""Small splits, and ways to read their batches."""

import itertools

import numpy as np

from flax_xla_ops.training.data import NO_LABEL, Examples


def numbered_examples(count):
    """Returns images of noise, each labelled with its own index."""
    images = np.random.default_rng(0).integers(256, size=(count, 5, 6, 3), dtype=np.uint8)
    return Examples(images, np.arange(count))


def concat_batches(batches, count=None):
    """Concatenates the inputs and the targets of the first ``count`` batches."""
    parts = list(itertools.islice(batches, count))
    batches.close()
    return tuple(np.concatenate(arrays) for arrays in zip(*parts, strict=True))


def assert_batches_equal(got, want):
    for got_array, want_array in zip(got, want, strict=True):
        np.testing.assert_array_equal(got_array, want_array, strict=True)


def classes_by_shade(data, split):
    """Returns the class of each image, keyed by the shade of its first pixel."""
    images, labels = concat_batches(split.each_once(7))
    real = zip(images[labels != NO_LABEL], labels[labels != NO_LABEL], strict=True)
    found = {int(image[0, 0, 0]): data.classes[label] for image, label in real}
    assert len(found) == len(split)
    return found


def all_targets(split):
    _, tokens = concat_batches(split.each_once(3))
    return tokens[tokens != NO_LABEL].tolist()

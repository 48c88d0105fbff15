"""A dataset's fingerprint."""

import numpy as np

from flax_xla_ops.training.data import Dataset, Examples
from tests.training.data.helpers import numbered_examples


def test_fingerprint_follows_pixels_labels_and_classes():
    images, labels = numbered_examples(4).images, np.array([0, 1, 0, 1])

    def fingerprint(images=images, labels=labels, classes="ab"):
        return Dataset(Examples(images, labels), numbered_examples(2), tuple(classes)).fingerprint

    assert fingerprint() == fingerprint(np.asfortranarray(images), labels.astype(np.uint8))
    edited = images.copy()
    edited[3, 4, 5, 2] ^= 1
    others = fingerprint(edited), fingerprint(labels=1 - labels), fingerprint(classes="ba")
    assert len({fingerprint(), *others}) == 4

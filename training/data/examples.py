"""Examples held in memory."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

Batch = tuple[np.ndarray, np.ndarray]
NO_LABEL = -1


@dataclass(frozen=True)
class Examples:
    """``images`` is uint8 ``[count, height, width, channels]``; ``labels`` is ``[count]``."""

    images: np.ndarray
    labels: np.ndarray

    def __post_init__(self) -> None:
        if self.images.dtype != np.uint8 or self.images.ndim != 4 or not self.images.size:
            raise ValueError(
                f"images is {self.images.dtype} of shape {self.images.shape}. "
                "Pass uint8 of shape [count, height, width, channels], with at least one image."
            )
        if self.labels.dtype.kind not in "iu" or self.labels.shape != self.images.shape[:1]:
            raise ValueError(
                f"labels is {self.labels.dtype} of shape {self.labels.shape}. "
                f"Pass {len(self.images)} integers, one for each image."
            )

    def __len__(self) -> int:
        return len(self.labels)

    def shuffled_batches(self, size: int, seed: int) -> Iterator[Batch]:
        """Endless full batches. Each pass over the examples has an order of its own."""
        random = np.random.default_rng(seed)
        order = itertools.chain.from_iterable(map(random.permutation, itertools.repeat(len(self))))
        while True:
            chosen = np.fromiter(order, int, count=size)
            yield self.images[chosen], self.labels[chosen].astype("int32")

    def each_once(self, size: int) -> Iterator[Batch]:
        """Full batches in order. Repeats that fill the last are labelled ``NO_LABEL``."""
        for start in range(0, len(self), size):
            wanted = np.arange(start, start + size)
            chosen = wanted % len(self)
            labels = self.labels[chosen].astype("int32")
            yield self.images[chosen], np.where(wanted < len(self), labels, NO_LABEL)


@dataclass(frozen=True)
class Dataset:
    """Training and test examples, whose labels index ``classes``."""

    train: Examples
    test: Examples
    classes: tuple[str, ...]

    def __post_init__(self) -> None:
        for name, labels in ("train", self.train.labels), ("test", self.test.labels):
            if labels.min() < 0 or labels.max() >= len(self.classes):
                raise ValueError(
                    f"{name} has labels from {labels.min()} to {labels.max()}, but there are "
                    f"{len(self.classes)} classes. Number them from 0."
                )

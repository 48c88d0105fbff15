"""Short digests that tell one set of examples from another."""

import abc
import hashlib
import sys
from collections.abc import Callable, Collection, Generator
from typing import Literal

import numpy as np

from flax_xla_ops.training.data._images.augmentation import AUGMENTATIONS, augmented
from flax_xla_ops.training.data._random import random_bits, shuffled


def fingerprint_of(*parts: object) -> str:
    """Arrays and bytes count by their contents, and anything else by its ``repr``."""
    whole = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            part = np.ascontiguousarray(part).data
        elif not isinstance(part, bytes):
            part = ascii(part).encode()
        whole.update(hashlib.sha256(part).digest())
    return whole.hexdigest()[:16]


Task = Literal["classify", "segment", "text"]
Batch = tuple[np.ndarray, np.ndarray]
Batches = Generator[Batch, None, None]

NO_LABEL = -1
"""The target of filler, which no loss or score may count."""

_ALL_ROWS = slice(None)


class Split(abc.ABC):
    """Numbered examples, drawn as batches of ``(inputs, targets)``.

    ======== ==================== ===================
    task     inputs               targets (int32)
    ======== ==================== ===================
    classify uint8 [n, h, w, c]   [n]
    segment  uint8 [n, h, w, c]   [n, h, w]
    text     int32 [n, context]   [n, context]
    ======== ==================== ===================

    Attributes:
        task: The row of the table above.
        shape: The shape of one input.
        fingerprint: Changes when the examples do.
    """

    task: Task
    shape: tuple[int, ...]
    fingerprint: str

    @abc.abstractmethod
    def __len__(self) -> int:
        """The number of examples."""

    @abc.abstractmethod
    def take(self, indices: np.ndarray) -> Batch:
        """The examples with these numbers, in new arrays."""

    def batches(
        self,
        batch_size: int,
        *,
        seed: int,
        start: int = 0,
        rows: slice = _ALL_ROWS,
        augment: Collection[str] = (),
    ) -> Batches:
        """Endless full batches. Each epoch is a new shuffle that holds every example once.

        A batch depends only on its number, ``seed`` and ``batch_size``.

        Args:
            batch_size: Examples in a batch, over all processes.
            seed: Draws the order and the augmentation.
            start: The number of the first batch. Earlier ones cost nothing.
            rows: This process's share of each batch. No other rows are read.
            augment: Any of "flip" (left to right) and "shift" (by up to 7% of the side).
        """
        share = _share(batch_size, rows)
        if not 0 <= seed < 2**64 or start < 0:
            raise ValueError(f"seed is {seed} and start is {start}. Pass both from 0 to 2**64.")
        if not set(augment) <= set(AUGMENTATIONS):
            raise ValueError(f"augment is {augment!r}. Pass a collection out of {AUGMENTATIONS}.")
        if augment and self.task == "text":
            raise ValueError(f"augment is {augment!r}, which is for images. Text takes none.")

        def batch(number: int) -> Batch:
            positions = number * batch_size + share
            inputs, targets = self.take(shuffled(positions, len(self), seed))
            if not augment:
                return inputs, targets
            return augmented(inputs, targets, augment, keys=random_bits(positions, seed))

        return self._deliver(batch, range(start, sys.maxsize // batch_size))

    def each_once(self, batch_size: int, rows: slice = _ALL_ROWS) -> Batches:
        """Full batches in order. Repeats fill the last, and their targets are ``NO_LABEL``."""
        share = _share(batch_size, rows)

        def batch(first: int) -> Batch:
            positions = first + share
            inputs, targets = self.take(np.minimum(positions, len(self) - 1))
            targets[positions >= len(self)] = NO_LABEL
            return inputs, targets

        return self._deliver(batch, range(0, len(self), batch_size))

    def _deliver(self, batch: Callable[[int], Batch], numbers: range) -> Batches:
        """A slow split overrides this to work ahead."""
        yield from map(batch, numbers)


def _share(batch_size: int, rows: slice) -> np.ndarray:
    if batch_size < 1:
        raise ValueError(f"batch_size is {batch_size}. Pass 1 or more.")
    return np.arange(batch_size)[rows]

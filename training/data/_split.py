"""The base class of splits, which turns numbered examples into batches."""

import abc
import sys
from collections.abc import Callable, Collection, Generator
from typing import Literal

import numpy as np

from flax_xla_ops._core.types import Shape
from flax_xla_ops.training.data._images.augmentation import AUGMENTATIONS, augment_batch
from flax_xla_ops.training.data._random import random_bits, shuffled_indices

Task = Literal["classify", "segment", "text"]
Batch = tuple[np.ndarray, np.ndarray]
Batches = Generator[Batch, None, None]

NO_LABEL = -1
"""The target of padding, which no loss or score may count."""

_ALL_ROWS = slice(None)


class Split(abc.ABC):
    """Numbered examples, which are drawn as batches of ``(inputs, targets)``.

    A subclass sets the attributes below, and defines ``__len__`` and ``take``.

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
        fingerprint: A digest that changes when the examples do.

    Examples:
        >>> import numpy as np
        >>> from flax_xla_ops.training.data import Split
        >>> class Counting(Split):
        ...     task, shape, fingerprint = "text", (2,), "counting"
        ...     def __len__(self):
        ...         return 3
        ...     def take(self, indices):
        ...         tokens = np.int32(indices[:, None] + np.arange(2))
        ...         return tokens, tokens + 1
        >>> [targets.tolist() for _, targets in Counting().each_once(2)]
        [[[1, 2], [2, 3]], [[3, 4], [-1, -1]]]
    """

    task: Task
    shape: Shape
    fingerprint: str

    @abc.abstractmethod
    def __len__(self) -> int:
        """Returns the number of examples."""

    @abc.abstractmethod
    def take(self, indices: np.ndarray) -> Batch:
        """Returns the ``(inputs, targets)`` of the examples at ``indices``, in new arrays."""

    def batches(
        self,
        batch_size: int,
        *,
        seed: int,
        start: int = 0,
        rows: slice = _ALL_ROWS,
        augment: Collection[str] = (),
    ) -> Batches:
        """Draws shuffled batches without end, for training.

        Each epoch is a new shuffle that holds every example once. A batch depends only on its
        number, ``seed`` and ``batch_size``.

        Args:
            batch_size: Examples in a batch, over all processes.
            seed: Seeds the order and the augmentation.
            start: The number of the first batch. Earlier ones cost nothing.
            rows: This process's share of each batch. No other rows are read.
            augment: Any of "flip" (left to right) and "shift" (by up to 7% of the side).

        Returns:
            A generator of ``(inputs, targets)``. Closing it stops any threads that it started.
        """
        offsets = _select_rows(batch_size, rows)
        if not 0 <= seed < 2**64 or start < 0:
            raise ValueError(f"seed is {seed} and start is {start}. Pass both from 0 to 2**64.")
        if not set(augment) <= set(AUGMENTATIONS):
            raise ValueError(f"augment is {augment!r}. Pass a collection out of {AUGMENTATIONS}.")
        if augment and self.task == "text":
            raise ValueError(f"augment is {augment!r}, which is for images. Text takes none.")

        def make_batch(number: int) -> Batch:
            positions = number * batch_size + offsets
            inputs, targets = self.take(shuffled_indices(positions, len(self), seed))
            if not augment:
                return inputs, targets
            return augment_batch(inputs, targets, augment, keys=random_bits(positions, seed))

        return self._map_batches(make_batch, range(start, sys.maxsize // batch_size))

    def each_once(self, batch_size: int, rows: slice = _ALL_ROWS) -> Batches:
        """Draws every example once and in order, for evaluation.

        Args:
            batch_size: Examples in a batch, over all processes.
            rows: This process's share of each batch.

        Returns:
            A generator of ``(inputs, targets)``. The last batch is padded with repeats of the
            last example, whose targets are ``NO_LABEL``.
        """
        offsets = _select_rows(batch_size, rows)

        def make_batch(first: int) -> Batch:
            positions = first + offsets
            inputs, targets = self.take(np.minimum(positions, len(self) - 1))
            targets[positions >= len(self)] = NO_LABEL
            return inputs, targets

        return self._map_batches(make_batch, range(0, len(self), batch_size))

    def _map_batches(self, make_batch: Callable[[int], Batch], numbers: range) -> Batches:
        """Yields ``make_batch`` of each number. A slow split overrides this to prefetch."""
        yield from map(make_batch, numbers)


def _select_rows(batch_size: int, rows: slice) -> np.ndarray:
    if batch_size < 1:
        raise ValueError(f"batch_size is {batch_size}. Pass 1 or more.")
    return np.arange(batch_size)[rows]

"""Images that need decoding: a small split is decoded once, and a large one is streamed."""

import math
import os
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from tqdm import tqdm

from flax_xla_ops.training.data._dataset import Dataset
from flax_xla_ops.training.data._images.decode import (
    DEFAULT_SIDE,
    Picture,
    decode,
    fit_mask,
    natural_shape,
)
from flax_xla_ops.training.data._images.examples import Examples
from flax_xla_ops.training.data._split import Batch, Batches, Split, Task, fingerprint_of

MOST_DECODED_BYTES = 64 * 2**20
_SURVEYED_IMAGES = 500
_DECODED_TOGETHER = 256
_MOST_THREADS = 8

Record = tuple[Picture, int | np.ndarray]


@dataclass(frozen=True)
class Records:
    """Numbered pictures with their targets. ``fetch`` may be called from any thread."""

    count: int
    fetch: Callable[[np.ndarray], Iterable[Record]]
    fingerprint: str
    task: Task = "classify"


class Stream(Split):
    """Decodes each batch in the background, shortly before it is wanted."""

    def __init__(self, records: Records, shape: tuple[int, ...]) -> None:
        self._records = records
        self.task, self.shape = records.task, shape
        self.fingerprint = fingerprint_of(records.fingerprint, shape)
        # Tiny images are mostly Python's work, which more threads would only slow down.
        tiny = shape[0] * shape[1] < DEFAULT_SIDE**2
        self._threads = 1 if tiny else min(os.cpu_count() or 1, _MOST_THREADS)

    def __len__(self) -> int:
        return self._records.count

    def take(self, indices: np.ndarray) -> Batch:
        images, targets = self._empty(len(indices))
        for row, (picture, target) in enumerate(self._records.fetch(indices)):
            images[row] = decode(picture, self.shape)
            is_mask = isinstance(target, np.ndarray)
            targets[row] = fit_mask(np.asarray(target), *self.shape[:2]) if is_mask else target
        return images, targets

    def decoded(self) -> Examples:
        """The same examples, in memory."""
        images, targets = self._empty(len(self))
        everything = np.arange(len(self))
        starts = range(0, len(self), _DECODED_TOGETHER)
        parts = self._deliver(lambda at: self.take(everything[at : at + starts.step]), starts)
        shown = tqdm(parts, "Decoding images", len(starts), leave=False, disable=None, delay=1)
        for at, part in zip(starts, shown, strict=True):
            images[at : at + starts.step], targets[at : at + starts.step] = part
        return Examples(images, targets)

    def _empty(self, count: int) -> Batch:
        target_shape = self.shape[:2] if self.task == "segment" else ()
        return np.empty((count, *self.shape), np.uint8), np.empty((count, *target_shape), np.int32)

    def _deliver(self, batch: Callable[[int], Batch], numbers: range) -> Batches:
        return prefetched(batch, numbers, self._threads)


def image_dataset(
    train: Records,
    test: Records,
    classes: Sequence[str],
    size: tuple[int, int] | None,
    channels: int | None,
) -> Dataset:
    """The training images choose the size and the channels, where those are ``None``."""
    if size is None or channels is None:
        spread = np.linspace(0, train.count - 1, min(train.count, _SURVEYED_IMAGES), dtype=int)
        natural = natural_shape(picture for picture, _ in train.fetch(spread))
        size, channels = size or natural[:2], channels or natural[2]
    shape = (*size, channels)

    def split(records: Records) -> Split:
        stream = Stream(records, shape)
        return stream.decoded() if len(stream) * math.prod(shape) <= MOST_DECODED_BYTES else stream

    return Dataset(split(train), split(test), tuple(classes))


T = TypeVar("T")


def prefetched(make: Callable[[int], T], numbers: range, threads: int) -> Generator[T, None, None]:
    """``map(make, numbers)``, a few items ahead. An error is raised in its item's turn."""
    import grain

    workers = set()

    def work(number: int) -> T:
        workers.add(threading.current_thread())
        return make(number)

    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=threads + 2)
    source = grain.MapDataset.range(numbers.start, numbers.stop, numbers.step)
    items = iter(source.map(work).to_iter_dataset(options))
    try:
        yield from items
    finally:
        items.close()
        # Grain does not wait for them. The garbage collector may close this from one of them.
        for worker in workers - {threading.current_thread()}:
            worker.join()

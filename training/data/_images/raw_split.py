"""Images that need decoding: a small split is decoded once, and a large one is streamed."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from tqdm import tqdm

from flax_xla_ops._core.types import Shape
from flax_xla_ops.training.data._dataset import Dataset
from flax_xla_ops.training.data._fingerprint import fingerprint_of
from flax_xla_ops.training.data._images.decode import (
    DEFAULT_SIDE,
    RawImage,
    decode_image,
    infer_image_shape,
    resize_mask,
)
from flax_xla_ops.training.data._images.examples import Examples
from flax_xla_ops.training.data._prefetch import prefetch_map
from flax_xla_ops.training.data._split import Batch, Batches, Split, Task

MAX_DECODED_BYTES = 64 * 2**20
_IMAGES_TO_INFER_SHAPE = 500
_DECODE_BATCH_SIZE = 256
_MAX_THREADS = 8

RawExample = tuple[RawImage, int | np.ndarray]
"""An image with its label or mask."""


@dataclass(frozen=True)
class RawSplit:
    """Numbered raw images with their targets. ``fetch`` may be called from any thread."""

    count: int
    fetch: Callable[[np.ndarray], Iterable[RawExample]]
    fingerprint: str
    task: Task = "classify"


class StreamedSplit(Split):
    """A split that decodes each batch in the background, shortly before it is needed."""

    def __init__(self, raw: RawSplit, shape: Shape) -> None:
        self._raw = raw
        self.task, self.shape = raw.task, shape
        self.fingerprint = fingerprint_of(raw.fingerprint, shape)
        # Python's overhead dominates for tiny images, so more threads would only be slower.
        is_tiny = shape[0] * shape[1] < DEFAULT_SIDE**2
        self._threads = 1 if is_tiny else min(os.cpu_count() or 1, _MAX_THREADS)

    def __len__(self) -> int:
        return self._raw.count

    def take(self, indices: np.ndarray) -> Batch:
        images, targets = self._allocate_batch(len(indices))
        for row, (raw_image, target) in enumerate(self._raw.fetch(indices)):
            images[row] = decode_image(raw_image, self.shape)
            is_mask = isinstance(target, np.ndarray)
            targets[row] = resize_mask(np.asarray(target), *self.shape[:2]) if is_mask else target
        return images, targets

    def decode_all(self) -> Examples:
        """Returns the same examples, decoded into memory."""
        images, targets = self._allocate_batch(len(self))
        indices = np.arange(len(self))
        size = _DECODE_BATCH_SIZE
        starts = range(0, len(self), size)
        batches = self._map_batches(lambda start: self.take(indices[start : start + size]), starts)
        progress = tqdm(batches, "Decoding images", len(starts), leave=False, disable=None, delay=1)
        for start, batch in zip(starts, progress, strict=True):
            images[start : start + size], targets[start : start + size] = batch
        return Examples(images, targets)

    def _allocate_batch(self, count: int) -> Batch:
        target_shape = self.shape[:2] if self.task == "segment" else ()
        return np.empty((count, *self.shape), np.uint8), np.empty((count, *target_shape), np.int32)

    def _map_batches(self, make_batch: Callable[[int], Batch], numbers: range) -> Batches:
        return prefetch_map(make_batch, numbers, self._threads)


def make_image_dataset(
    train: RawSplit,
    test: RawSplit,
    classes: Sequence[str],
    size: tuple[int, int] | None,
    channels: int | None,
) -> Dataset:
    """Builds a dataset, and infers a missing ``size`` or ``channels`` from the training images."""
    if size is None or channels is None:
        sample_size = min(train.count, _IMAGES_TO_INFER_SHAPE)
        sample = np.linspace(0, train.count - 1, sample_size, dtype=int)
        inferred = infer_image_shape(raw_image for raw_image, _ in train.fetch(sample))
        size, channels = size or inferred[:2], channels or inferred[2]
    shape = (*size, channels)

    def make_split(raw: RawSplit) -> Split:
        split = StreamedSplit(raw, shape)
        return split.decode_all() if len(split) * math.prod(shape) <= MAX_DECODED_BYTES else split

    return Dataset(make_split(train), make_split(test), tuple(classes))

"""Random flips and shifts of a batch, as one gather."""

from collections.abc import Collection

import numpy as np

from flax_xla_ops.training.data._random import random_below

AUGMENTATIONS = ("flip", "shift")
_MAX_SHIFT_FRACTION = 0.07


def augment_batch(
    images: np.ndarray, targets: np.ndarray, names: Collection[str], keys: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Flips and shifts each image as its key decides. A mask moves with its image."""
    count, height, width, channels = images.shape
    ys, xs = np.arange(height), np.arange(width)
    if "flip" in names:
        xs = np.where(random_below(2, keys, 0)[:, None], xs[::-1], xs)
    if "shift" in names:
        ys, xs = _shift_coordinates(ys, keys, stream=1), _shift_coordinates(xs, keys, stream=2)
    pixels = (np.arange(count)[:, None] * height + ys)[:, :, None] * width + xs[..., None, :]
    augmented = images.reshape(-1, channels).take(pixels, axis=0)
    return augmented, targets.take(pixels) if targets.ndim > 1 else targets


def _shift_coordinates(coordinates: np.ndarray, keys: np.ndarray, stream: int) -> np.ndarray:
    """Shifts by a random offset, and repeats the edge so that masks stay correct in the gap."""
    side = coordinates.shape[-1]
    max_shift = max(1, round(side * _MAX_SHIFT_FRACTION))
    offsets = random_below(2 * max_shift + 1, keys, stream) - max_shift
    return np.clip(coordinates + offsets[:, None], 0, side - 1)

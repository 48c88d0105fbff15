"""Random flips and shifts of a whole batch, as one gather."""

from collections.abc import Collection

import numpy as np

from flax_xla_ops.training.data._random import random_below

AUGMENTATIONS = ("flip", "shift")
_SHIFT_FRACTION = 0.07


def augmented(
    images: np.ndarray, targets: np.ndarray, names: Collection[str], keys: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Moves each image as its key decides, and its target with it if that is a mask."""
    count, height, width, channels = images.shape
    ys, xs = np.arange(height), np.arange(width)
    if "flip" in names:
        xs = np.where(random_below(2, keys, 0)[:, None], xs[::-1], xs)
    if "shift" in names:
        ys, xs = _shifted(ys, keys, stream=1), _shifted(xs, keys, stream=2)
    pixels = (np.arange(count)[:, None] * height + ys)[:, :, None] * width + xs[..., None, :]
    moved = images.reshape(-1, channels).take(pixels, axis=0)
    return moved, targets.take(pixels) if targets.ndim > 1 else targets


def _shifted(coordinates: np.ndarray, keys: np.ndarray, stream: int) -> np.ndarray:
    """The edge is repeated into the gap, so a mask stays true of every pixel."""
    side = coordinates.shape[-1]
    reach = max(1, round(side * _SHIFT_FRACTION))
    offsets = random_below(2 * reach + 1, keys, stream) - reach
    return np.clip(coordinates + offsets[:, None], 0, side - 1)

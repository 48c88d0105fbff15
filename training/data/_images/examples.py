"""Images held in memory."""

import functools

import numpy as np

from flax_xla_ops.training.data._fingerprint import fingerprint_of
from flax_xla_ops.training.data._split import Batch, Split


class Examples(Split):
    """A split of images in memory, with a label for each image or for each pixel.

    Args:
        images: uint8 ``[count, height, width, channels]``.
        labels: Integers, ``[count]`` to classify or ``[count, height, width]`` to segment.

    Raises:
        ValueError: If either has another dtype or shape.

    Examples:
        >>> import numpy as np
        >>> from flax_xla_ops.training.data import Examples
        >>> examples = Examples(np.zeros((3, 8, 8, 1), np.uint8), np.array([2, 0, 1]))
        >>> images, labels = examples.take(np.array([0, 2]))
        >>> examples.task, images.shape, labels.tolist()
        ('classify', (2, 8, 8, 1), [2, 1])
    """

    def __init__(self, images: np.ndarray, labels: np.ndarray) -> None:
        images, labels = np.asarray(images), np.asarray(labels)
        if images.dtype != np.uint8 or images.ndim != 4 or not images.size:
            raise ValueError(
                f"images is {images.dtype} of shape {images.shape}. "
                "Pass uint8 of shape [count, height, width, channels], with at least one image."
            )
        shapes = images.shape[:1], images.shape[:3]
        if labels.dtype.kind not in "iu" or labels.shape not in shapes:
            raise ValueError(
                f"labels is {labels.dtype} of shape {labels.shape}. Pass {len(images)} integers, "
                f"one for each image, or masks of shape {shapes[1]}."
            )
        self.images, self.labels = images, labels
        self.task = "classify" if labels.ndim == 1 else "segment"
        self.shape = images.shape[1:]

    @functools.cached_property
    def fingerprint(self) -> str:  # type: ignore[override]
        """A digest of the images and labels."""
        return fingerprint_of(self.images.shape, self.images, self.labels.astype(np.int32))

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, indices: np.ndarray) -> Batch:
        """Returns copies of the images and labels at ``indices``."""
        return self.images[indices], self.labels[indices].astype(np.int32)

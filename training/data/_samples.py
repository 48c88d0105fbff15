"""The datasets that need no download. ``FASHION_MNIST_LICENSE`` credits the images."""

from importlib import resources

import numpy as np

from flax_xla_ops.training.data._dataset import Dataset
from flax_xla_ops.training.data._images.decode import RawImage
from flax_xla_ops.training.data._images.examples import Examples
from flax_xla_ops.training.data._images.raw_split import RawExample, RawSplit, make_image_dataset
from flax_xla_ops.training.data._random import random_below, shuffled_indices

FASHION_MNIST_CLASSES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)
_SCENE_SIDE = 32
_GARMENTS_PER_SCENE = 3
_FOREGROUND_THRESHOLD = 24


def fashion_mnist_sample(
    size: tuple[int, int] | None = None, channels: int | None = None
) -> Dataset:
    """Loads the sample of Fashion-MNIST that ships with the package.

    Args:
        size: The ``(height, width)`` to resize the images to. By default they are 28x28.
        channels: 1 (the default) or 3.

    Returns:
        4,000 training and 1,000 test images, evenly divided among ten classes.

    Examples:
        >>> from flax_xla_ops.training.data import fashion_mnist_sample
        >>> data = fashion_mnist_sample()
        >>> len(data.train), len(data.test), data.shape, data.classes[:2]
        (4000, 1000, (28, 28, 1), ('T-shirt/top', 'Trouser'))
    """
    return _make_dataset(*_load_garments(), FASHION_MNIST_CLASSES, size, channels)


def fashion_mnist_scenes(
    size: tuple[int, int] | None = None, channels: int | None = None
) -> Dataset:
    """Builds a segmentation dataset of 32x32 images, each with three half-size garments.

    The masks are derived, not drawn: a pixel has its garment's class unless it is nearly black.
    """
    train, test = map(_compose_scenes, _load_garments())
    return _make_dataset(train, test, ("Background", *FASHION_MNIST_CLASSES), size, channels)


def read_python_reference() -> str:
    """Returns the language reference that ``help()`` shows, without repeated paragraphs."""
    from pydoc_data.topics import topics

    # Topics quote each other, which would put test text among the training text.
    paragraphs = (part for name in sorted(topics) for part in topics[name].strip().split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs))


def _load_garments() -> tuple[Examples, Examples]:
    path = resources.files(__package__) / "fashion_mnist_sample.npz"
    with path.open("rb") as file, np.load(file) as arrays:
        return (
            Examples(arrays["train_images"], arrays["train_labels"]),
            Examples(arrays["test_images"], arrays["test_labels"]),
        )


def _compose_scenes(garments: Examples) -> Examples:
    count, side = len(garments), garments.shape[0] // 2
    halved = (garments.images.reshape(count, side, 2, side, 2).sum((2, 4)) // 4).astype(np.uint8)
    images, masks = np.zeros((2, count, _SCENE_SIDE, _SCENE_SIDE), np.uint8)
    scenes, slack = np.arange(count), _SCENE_SIDE - 2 * side
    for layer in range(_GARMENTS_PER_SCENE):
        indices = shuffled_indices(scenes, count, seed=layer)
        # Each garment has its own corner, with jitter, so that they touch but overlap little.
        corner = np.stack(np.divmod((scenes + layer) % 4, 2)) * side
        top, left = corner + random_below(slack + 1, np.arange(2)[:, None], scenes, layer)
        scene, y, x = np.nonzero(halved[indices] >= _FOREGROUND_THRESHOLD)
        pixels = scene, top[scene] + y, left[scene] + x
        images[pixels] = halved[indices[scene], y, x]
        masks[pixels] = garments.labels[indices[scene]] + 1
    return Examples(images[..., None], masks)


def _make_dataset(
    train: Examples,
    test: Examples,
    classes: tuple[str, ...],
    size: tuple[int, int] | None,
    channels: int | None,
) -> Dataset:
    """Resizes the images only if ``size`` or ``channels`` differs from their own."""
    if size in (None, train.shape[:2]) and channels in (None, train.shape[2]):
        return Dataset(train, test, classes)
    return make_image_dataset(_to_raw_split(train), _to_raw_split(test), classes, size, channels)


def _to_raw_split(examples: Examples) -> RawSplit:
    def fetch(indices: np.ndarray) -> list[RawExample]:
        return [(RawImage(str(i), examples.images[i]), examples.labels[i]) for i in indices]

    return RawSplit(len(examples), fetch, examples.fingerprint, examples.task)

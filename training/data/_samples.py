"""The data that needs no download. ``FASHION_MNIST_LICENSE`` credits the images."""

from importlib import resources

import numpy as np

from flax_xla_ops.training.data._dataset import Dataset
from flax_xla_ops.training.data._images.decode import Picture
from flax_xla_ops.training.data._images.examples import Examples
from flax_xla_ops.training.data._images.records import Record, Records, image_dataset
from flax_xla_ops.training.data._random import random_below, shuffled

GARMENTS = (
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
_GARMENTS_IN_A_SCENE = 3
_DARKEST_CLOTH = 24


def fashion_mnist_sample(
    size: tuple[int, int] | None = None, channels: int | None = None
) -> Dataset:
    """4,000 training and 1,000 test images of 28x28 pixels, even over ten classes."""
    return _in_shape(*_garments(), GARMENTS, size, channels)


def fashion_mnist_scenes(
    size: tuple[int, int] | None = None, channels: int | None = None
) -> Dataset:
    """The sample's garments at half size, three to a 32x32 image, with a class for each pixel.

    Nobody drew these masks: a pixel has its garment's class wherever that is not nearly black.
    """
    train, test = map(_scenes, _garments())
    return _in_shape(train, test, ("Background", *GARMENTS), size, channels)


def python_reference() -> str:
    """The language reference that this Python's ``help()`` shows, with no paragraph twice."""
    from pydoc_data.topics import topics

    # Topics quote each other, which would put test text among the training text.
    paragraphs = (part for name in sorted(topics) for part in topics[name].strip().split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs))


def _garments() -> tuple[Examples, Examples]:
    path = resources.files(__package__) / "fashion_mnist_sample.npz"
    with path.open("rb") as file, np.load(file) as arrays:
        return (
            Examples(arrays["train_images"], arrays["train_labels"]),
            Examples(arrays["test_images"], arrays["test_labels"]),
        )


def _scenes(garments: Examples) -> Examples:
    count, side = len(garments), garments.shape[0] // 2
    halved = (garments.images.reshape(count, side, 2, side, 2).sum((2, 4)) // 4).astype(np.uint8)
    images, masks = np.zeros((2, count, _SCENE_SIDE, _SCENE_SIDE), np.uint8)
    scenes, slack = np.arange(count), _SCENE_SIDE - 2 * side
    for layer in range(_GARMENTS_IN_A_SCENE):
        chosen = shuffled(scenes, count, seed=layer)
        # Each takes a corner of its own, loosely, so that they touch but hide little.
        corner = np.stack(np.divmod((scenes + layer) % 4, 2)) * side
        top, left = corner + random_below(slack + 1, np.arange(2)[:, None], scenes, layer)
        scene, y, x = np.nonzero(halved[chosen] >= _DARKEST_CLOTH)
        place = scene, top[scene] + y, left[scene] + x
        images[place] = halved[chosen[scene], y, x]
        masks[place] = garments.labels[chosen[scene]] + 1
    return Examples(images[..., None], masks)


def _in_shape(
    train: Examples,
    test: Examples,
    classes: tuple[str, ...],
    size: tuple[int, int] | None,
    channels: int | None,
) -> Dataset:
    if size in (None, train.shape[:2]) and channels in (None, train.shape[2]):
        return Dataset(train, test, classes)
    return image_dataset(_records(train), _records(test), classes, size, channels)


def _records(examples: Examples) -> Records:
    def fetch(indices: np.ndarray) -> list[Record]:
        return [(Picture(str(i), examples.images[i]), examples.labels[i]) for i in indices]

    return Records(len(examples), fetch, examples.fingerprint, examples.task)

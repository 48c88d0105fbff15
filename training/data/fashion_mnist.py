"""The Fashion-MNIST sample inside the package. ``FASHION_MNIST_LICENSE`` credits it."""

from importlib import resources

import numpy as np

from flax_xla_ops.training.data.examples import Dataset, Examples

_CLASSES = (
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


def fashion_mnist_sample() -> Dataset:
    """4,000 training and 1,000 test images of 28x28 pixels, even over ten classes."""
    path = resources.files(__package__) / "fashion_mnist_sample.npz"
    with path.open("rb") as file, np.load(file) as arrays:
        train, test = (
            Examples(arrays[f"{split}_images"], arrays[f"{split}_labels"])
            for split in ("train", "test")
        )
    return Dataset(train, test, _CLASSES)

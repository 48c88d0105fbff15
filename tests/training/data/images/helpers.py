"""Writing and loading folders of images."""

import numpy as np
from PIL import Image

from flax_xla_ops.training.data import load_dataset

NOISE = np.random.default_rng(0).integers(256, size=(6, 10, 3), dtype=np.uint8)


def save_image(path, shade=0, size=(8, 8), mode="L"):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", size, shade).convert(mode).save(path)


def make_folder(root, counts, first_shade=0):
    """Writes images that each have their own shade, and returns the class of each shade."""
    classes = dict(enumerate((n for n, count in counts.items() for _ in range(count)), first_shade))
    for shade, name in classes.items():
        save_image(root / name / f"{shade}.png", shade)
    return classes


def load_folder(root, **options):
    return load_dataset(root, task="classify", **options)

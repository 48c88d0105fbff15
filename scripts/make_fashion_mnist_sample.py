"""Rebuilds the Fashion-MNIST sample that ships in the package.

It keeps the first images of each class, from the official training and test files
separately. Debian has those files: ``apt-get install dataset-fashion-mnist``.
"""

import argparse
from pathlib import Path

import numpy as np

from flax_xla_ops.training.data._tfds.fashion_mnist import DEBIAN_FOLDER, read_idx

SAMPLE = Path(__file__).parent.parent / "training" / "data" / "fashion_mnist_sample.npz"
SPLITS = {"train": ("train", 400), "test": ("t10k", 100)}  # The file prefix, and images per class.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, default=DEBIAN_FOLDER)
    source = parser.parse_args().source
    arrays = {}
    for split, (prefix, count) in SPLITS.items():
        images = read_idx(source / f"{prefix}-images-idx3-ubyte.gz")[..., None]
        labels = read_idx(source / f"{prefix}-labels-idx1-ubyte.gz")
        indices = np.sort(np.concatenate([np.flatnonzero(labels == c)[:count] for c in range(10)]))
        arrays |= {f"{split}_images": images[indices], f"{split}_labels": labels[indices]}
    np.savez_compressed(SAMPLE, **arrays)


if __name__ == "__main__":
    main()

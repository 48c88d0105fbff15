"""Rebuilds the Fashion-MNIST sample that ships in the package.

It keeps the first images of each class, from the official training and test files
separately. Debian has those files: ``apt-get install dataset-fashion-mnist``.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np

SAMPLE = Path(__file__).parent.parent / "training" / "data" / "fashion_mnist_sample.npz"
SPLITS = {"train": ("train", 400), "test": ("t10k", 100)}  # file prefix, images of each class


def read_idx(path: Path, header_bytes: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, default="/usr/share/datasets/fashion-mnist")
    source = parser.parse_args().source
    arrays = {}
    for split, (prefix, count) in SPLITS.items():
        images = read_idx(source / f"{prefix}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28, 1)
        labels = read_idx(source / f"{prefix}-labels-idx1-ubyte.gz", 8)
        kept = np.sort(np.concatenate([np.flatnonzero(labels == c)[:count] for c in range(10)]))
        arrays |= {f"{split}_images": images[kept], f"{split}_labels": labels[kept]}
    np.savez_compressed(SAMPLE, **arrays)


if __name__ == "__main__":
    main()

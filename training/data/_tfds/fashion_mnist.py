"""TFDS's ``fashion_mnist``, prepared without TensorFlow, and from local files if there are any."""

import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from PIL import Image

from flax_xla_ops.training.data._samples import FASHION_MNIST_CLASSES

OFFICIAL_URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"
DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
_FILES = {
    "train": ("train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"),
    "test": ("t10k-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte.gz"),
}


class FashionMnist(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """A builder with the name, version, features and keys of TFDS's, so TFDS reads its files."""

    VERSION = tfds.core.Version("3.0.1")

    def _info(self) -> tfds.core.DatasetInfo:
        features = {
            "image": tfds.features.Image(shape=(28, 28, 1)),
            "label": tfds.features.ClassLabel(names=FASHION_MNIST_CLASSES),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            description="Fashion-MNIST, by Han Xiao, Kashif Rasul and Roland Vollgraf (Zalando).",
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("image", "label"),
            homepage="https://github.com/zalandoresearch/fashion-mnist",
        )

    def _split_generators(self, dl_manager: tfds.download.DownloadManager) -> dict[str, Any]:
        names = [name for pair in _FILES.values() for name in pair]
        for folder in Path(self.data_dir_root, "downloads", "manual", self.name), DEBIAN_FOLDER:
            paths = {name: folder / name for name in names}
            if all(path.is_file() for path in paths.values()):
                break
        else:
            paths = dl_manager.download({name: OFFICIAL_URL + name for name in names})
        return {
            split: self._generate_examples(read_idx(paths[images]), read_idx(paths[labels]))
            for split, (images, labels) in _FILES.items()
        }

    def _generate_examples(self, images: np.ndarray, labels: np.ndarray) -> Iterator[Any]:
        # TFDS encodes an array with TensorFlow, but a Pillow image with Pillow.
        for key, (image, label) in enumerate(zip(images, labels, strict=True)):
            yield key, {"image": Image.fromarray(image), "label": int(label)}


def read_idx(path: Path) -> np.ndarray:
    """Reads a gzipped IDX file: a magic number that ends in the rank, the shape, then bytes."""
    try:
        contents = gzip.decompress(path.read_bytes())
        shape = np.frombuffer(contents, ">u4", count=contents[3], offset=4)
        return np.frombuffer(contents, np.uint8, offset=4 + shape.nbytes).reshape(tuple(shape))
    except (gzip.BadGzipFile, zlib.error, EOFError, IndexError, ValueError) as error:
        raise OSError(f"{path} is not a complete gzipped IDX file: {error}") from error

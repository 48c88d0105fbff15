"""Building small TensorFlow Datasets sets."""

import numpy as np
import tensorflow_datasets as tfds
from PIL import Image

CLASSES = ("even", "odd")
STORED_AS = {
    "png": tfds.features.Image(shape=(None, None, 1)),
    "bytes": tfds.features.Tensor(shape=(4, 6, 1), dtype=np.uint8, encoding="bytes"),
    "numbers": tfds.features.Tensor(shape=(4, 6), dtype=np.uint8),
}


def define_builder(features, splits, **builder_options):
    """Returns a builder class whose examples come from the iterables in ``splits``."""

    class TinySet(
        tfds.core.GeneratorBasedBuilder, **{"skip_registration": True, **builder_options}
    ):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, dl_manager):
            return {name: self._generate_examples(examples) for name, examples in splits.items()}

        def _generate_examples(self, examples):
            yield from enumerate(examples)

    return TinySet


def prepare_set(folder, features, splits):
    builder = define_builder(features, splits)(data_dir=folder)
    builder.download_and_prepare(file_format="array_record")
    return builder.data_dir


def image_features(stored_as="png"):
    return {"pixels": STORED_AS[stored_as], "kind": tfds.features.ClassLabel(names=CLASSES)}


def image_examples(shades, stored_as="png", labelled=True):
    for shade in shades:
        grey = np.full((4, 6), shade, np.uint8)
        pixels = {"png": Image.fromarray(grey), "bytes": grey[..., None], "numbers": grey}
        yield {"pixels": pixels[stored_as], "kind": shade % 2 if labelled else -1}


def classes_of(shades):
    return {shade: CLASSES[shade % 2] for shade in shades}

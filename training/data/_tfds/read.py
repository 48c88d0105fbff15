"""Reading the images or the text of a TensorFlow Datasets set."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import tensorflow_datasets as tfds
from filelock import FileLock
from tensorflow_datasets.proto import tf_example_pb2

from flax_xla_ops.training.data._dataset import Dataset
from flax_xla_ops.training.data._fingerprint import fingerprint_of
from flax_xla_ops.training.data._holdout import MAX_TEST_IMAGES, holdout_size
from flax_xla_ops.training.data._images.decode import RawImage
from flax_xla_ops.training.data._images.raw_split import RawExample, RawSplit, make_image_dataset
from flax_xla_ops.training.data._random import shuffled_indices
from flax_xla_ops.training.data._text.token_file import TokenFile, make_token_dataset, write_tokens
from flax_xla_ops.training.data._text.tokenizer import Tokenizer
from flax_xla_ops.training.data._tfds.prepare import (
    Builder,
    find_builder,
    prepare_once,
    resolve_data_dir,
)

Feature: TypeAlias = tfds.features.FeatureConnector

_TEST_SPLITS = ("test", "validation", "valid", "val", "dev")
_READ_BATCH_SIZE = 256


class _RecordReader:
    """Reads the records of one split, and leaves their fields encoded.

    TFDS's own decoding is slower, and would also decode the features that go unused.
    """

    def __init__(self, builder: Builder, split: str) -> None:
        self._name = f"the split {split!r} of {builder.data_dir}"
        self._source = builder.as_data_source(
            split,
            deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES,
            file_format=tfds.core.FileFormat.ARRAY_RECORD,
        )
        self.count = len(self._source)
        (self.first_record,) = self.read([0])
        # A set's version changes with its examples. The rest detects a user's rebuilt set.
        size = int(builder.info.splits[split].num_bytes)
        fields = (self.first_record[key].SerializeToString() for key in sorted(self.first_record))
        self.fingerprint = fingerprint_of(builder.info.full_name, split, self.count, size, *fields)

    def read(self, indices: Sequence[int]) -> list[Any]:
        """Returns a map from feature names to ``tf.train.Feature`` protos for each record."""
        try:
            records = self._source.__getitems__(indices)
        except (RuntimeError, IndexError) as error:
            raise OSError(f"Cannot read {self._name}: {' '.join(str(error).split())}") from error
        return [tf_example_pb2.Example.FromString(record).features.feature for record in records]


def load_tfds_images(
    name: str,
    data_dir: str | os.PathLike[str] | None,
    size: tuple[int, int] | None,
    channels: int | None,
) -> Dataset:
    folder = resolve_data_dir(data_dir)
    builder = find_builder(name, folder)
    image_key = _find_feature_key(builder, "image", _is_image, "classify")
    label_key = _find_feature_key(builder, "label", _is_label, "classify")
    builder = prepare_once(builder, folder)

    def is_labelled(split: str) -> bool:
        return _RecordReader(builder, split).first_record[label_key].int64_list.value[0] >= 0

    train_split, test_split = _choose_splits(builder, is_labelled)
    train = _to_raw_split(builder, train_split, image_key, label_key)
    if test_split is None:
        train, test = _hold_out(name, train)
    else:
        test = _to_raw_split(builder, test_split, image_key, label_key)
    return make_image_dataset(train, test, builder.info.features[label_key].names, size, channels)


def load_tfds_text(
    name: str, data_dir: str | os.PathLike[str] | None, tokenizer: Tokenizer, context: int
) -> Dataset:
    folder = resolve_data_dir(data_dir)
    builder = find_builder(name, folder)
    features = _get_features(builder)
    if any(map(_is_image, features.values())) and "text" not in features:
        # The only text features of such a set are file names.
        raise ValueError(f"{name} is a set of images, which does not suit the task 'text'.")
    key = _find_feature_key(builder, "text", _is_text, "text")
    builder = prepare_once(builder, folder)

    def load_tokens(split: str) -> TokenFile:
        reader = _RecordReader(builder, split)
        fingerprint = fingerprint_of(reader.fingerprint, key, tokenizer.fingerprint)
        path = folder / "tokens" / f"{builder.name}-{split}-{fingerprint}"
        if not path.exists():
            _cache_tokens(path, _read_documents(reader, key), tokenizer)
        return TokenFile(path.open("rb"), tokenizer, fingerprint)

    train_split, test_split = _choose_splits(builder, lambda split: True)
    train = load_tokens(train_split)
    test = load_tokens(test_split) if test_split else None
    return make_token_dataset(name, train, test, context)


def _get_features(builder: Builder) -> dict[str, Feature]:
    features = builder.info.features
    return dict(features.items()) if isinstance(features, tfds.features.FeaturesDict) else {}


def _find_feature_key(
    builder: Builder, kind: str, is_suitable: Callable[[Feature], bool], task: str
) -> str:
    """Finds a suitable feature: a supervised key, else the one named ``kind``, else the first."""
    features = _get_features(builder)
    for key in *(builder.info.supervised_keys or ()), kind, *sorted(features):
        if isinstance(key, str) and is_suitable(features.get(key)):
            return key
    raise ValueError(
        f"{builder.name} has no {kind} for the task {task!r}: its features are {sorted(features)}."
    )


def _is_image(feature: Feature) -> bool:
    if type(feature) is tfds.features.Tensor:
        shape = feature.shape
        has_image_shape = len(shape) == 2 or (len(shape) == 3 and shape[2] in (1, 3))
        return has_image_shape and None not in shape and feature.np_dtype == np.uint8
    return isinstance(feature, tfds.features.Image) and feature.np_dtype != np.float32


def _is_label(feature: Feature) -> bool:
    return isinstance(feature, tfds.features.ClassLabel)


def _is_text(feature: Feature) -> bool:
    is_scalar = isinstance(feature, tfds.features.Tensor) and feature.shape == ()
    return is_scalar and np.dtype(feature.np_dtype).kind in "OSU"


def _choose_splits(builder: Builder, is_usable: Callable[[str], bool]) -> tuple[str, str | None]:
    """Returns the training split ("train", else the largest), and the test split if any."""
    sizes = {name: split.num_examples for name, split in sorted(builder.info.splits.items())}
    usable = [name for name, size in sizes.items() if size and is_usable(name)]
    if not usable:
        raise ValueError(f"{builder.name} has no labelled examples in its splits {list(sizes)}.")
    train = max(usable, key=lambda name: (name == "train", name not in _TEST_SPLITS, sizes[name]))
    return train, next((name for name in _TEST_SPLITS if name in usable and name != train), None)


def _to_raw_split(builder: Builder, split: str, image_key: str, label_key: str) -> RawSplit:
    reader, feature = _RecordReader(builder, split), builder.info.features[image_key]
    is_encoded = isinstance(feature, tfds.features.Image)

    def fetch(indices: np.ndarray) -> Iterator[RawExample]:
        for index, fields in zip(indices, reader.read(indices.tolist()), strict=True):
            name = f"{builder.name}/{split}[{index}]"
            (label,) = fields[label_key].int64_list.value
            if label < 0:
                raise ValueError(f"{name} has no label, though others in its split have.")
            field = fields[image_key]
            (image,) = field.bytes_list.value or [np.array(field.int64_list.value, np.uint8)]
            yield RawImage(name, image if is_encoded else feature.decode_example_np(image)), label

    return RawSplit(reader.count, fetch, reader.fingerprint)


def _hold_out(name: str, raw: RawSplit) -> tuple[RawSplit, RawSplit]:
    """Splits off test examples. It shuffles first, as some sets are stored class by class."""
    num_test = holdout_size(raw.count, MAX_TEST_IMAGES)
    if not num_test:
        raise ValueError(f"{name} has one example, which leaves none for testing.")

    def subset(start: int, stop: int) -> RawSplit:
        def fetch(indices: np.ndarray) -> Iterable[RawExample]:
            return raw.fetch(shuffled_indices(start + indices, raw.count, seed=0))

        return RawSplit(stop - start, fetch, fingerprint_of(raw.fingerprint, start, stop))

    return subset(num_test, raw.count), subset(0, num_test)


def _read_documents(reader: _RecordReader, key: str) -> Iterator[str]:
    """Yields each record's text, after a blank line."""
    for start in range(0, reader.count, _READ_BATCH_SIZE):
        for fields in reader.read(range(reader.count)[start : start + _READ_BATCH_SIZE]):
            (text,) = fields[key].bytes_list.value
            yield "\n\n" + text.decode(errors="replace")


def _cache_tokens(path: Path, documents: Iterable[str], tokenizer: Tokenizer) -> None:
    """Writes the tokens atomically and only once, however many processes ask for them."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")
    with FileLock(f"{path}.lock"):
        if not path.exists():
            with partial.open("wb") as file:
                write_tokens(documents, tokenizer, file)
            partial.replace(path)

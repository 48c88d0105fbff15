"""The images or the text of a TensorFlow Datasets set."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from filelock import FileLock
from tensorflow_datasets.proto import tf_example_pb2

from flax_xla_ops.training.data._dataset import MOST_TEST_IMAGES, Dataset, held_out
from flax_xla_ops.training.data._images.decode import Picture
from flax_xla_ops.training.data._images.records import Record, Records, image_dataset
from flax_xla_ops.training.data._random import shuffled
from flax_xla_ops.training.data._split import fingerprint_of
from flax_xla_ops.training.data._text.tokenizer import Tokenizer
from flax_xla_ops.training.data._text.tokens import TokenFile, token_dataset, write_tokens
from flax_xla_ops.training.data._tfds.prepare import Builder, data_folder, find_builder, prepared

_TEST_SPLITS = ("test", "validation", "valid", "val", "dev")
_READ_TOGETHER = 256


class StoredSplit:
    """Gives each record's fields as stored.

    TFDS's own decoding is slower, and would also decode the features that go unused.
    """

    def __init__(self, builder: tfds.core.DatasetBuilder, split: str) -> None:
        self._name = f"the split {split!r} of {builder.data_dir}"
        self._source = builder.as_data_source(
            split,
            deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES,
            file_format=tfds.core.FileFormat.ARRAY_RECORD,
        )
        self.count = len(self._source)
        (self.first,) = self.read([0])
        # A set's version changes with its examples. The rest catches a rebuilt set of one's own.
        size = int(builder.info.splits[split].num_bytes)
        fields = (self.first[key].SerializeToString() for key in sorted(self.first))
        self.fingerprint = fingerprint_of(builder.info.full_name, split, self.count, size, *fields)

    def read(self, indices: Sequence[int]) -> list[Any]:
        try:
            records = self._source.__getitems__(indices)
        except (RuntimeError, IndexError) as error:
            raise OSError(f"Cannot read {self._name}: {' '.join(str(error).split())}") from error
        return [tf_example_pb2.Example.FromString(record).features.feature for record in records]


def image_set(
    name: str,
    data_dir: str | os.PathLike[str] | None,
    size: tuple[int, int] | None,
    channels: int | None,
) -> Dataset:
    folder = data_folder(data_dir)
    builder = find_builder(name, folder)
    image_key = _feature_key(builder, "image", _is_image, "classify")
    label_key = _feature_key(builder, "label", _is_label, "classify")
    builder = prepared(builder, folder)

    def is_labelled(split: str) -> bool:
        return StoredSplit(builder, split).first[label_key].int64_list.value[0] >= 0

    train_split, test_split = _choose_splits(builder, is_labelled)
    train = _image_records(builder, train_split, image_key, label_key)
    if test_split is None:
        train, test = _hold_out(name, train)
    else:
        test = _image_records(builder, test_split, image_key, label_key)
    return image_dataset(train, test, builder.info.features[label_key].names, size, channels)


def text_set(
    name: str, data_dir: str | os.PathLike[str] | None, tokenizer: Tokenizer, context: int
) -> Dataset:
    folder = data_folder(data_dir)
    builder = find_builder(name, folder)
    if any(map(_is_image, _features(builder).values())) and "text" not in _features(builder):
        # Such sets keep file names as text.
        raise ValueError(f"{name} is a set of images, which does not suit the task 'text'.")
    key = _feature_key(builder, "text", _is_text, "text")
    builder = prepared(builder, folder)

    def tokens(split: str) -> TokenFile:
        stored = StoredSplit(builder, split)
        fingerprint = fingerprint_of(stored.fingerprint, key, tokenizer.fingerprint)
        path = folder / "tokens" / f"{builder.name}-{split}-{fingerprint}"
        if not path.exists():
            _write_once(path, _documents(stored, key), tokenizer)
        return TokenFile(path.open("rb"), tokenizer, fingerprint)

    train, test = _choose_splits(builder, lambda split: True)
    return token_dataset(name, tokens(train), tokens(test) if test else None, context)


def _features(builder: Builder) -> dict[str, Any]:
    features = builder.info.features
    return dict(features.items()) if isinstance(features, tfds.features.FeaturesDict) else {}


def _feature_key(builder: Builder, kind: str, suits: Callable[[Any], bool], task: str) -> str:
    """The suitable feature that the set marks for supervised use, else by name, else the first."""
    features = _features(builder)
    for key in *(builder.info.supervised_keys or ()), kind, *sorted(features):
        if isinstance(key, str) and suits(features.get(key)):
            return key
    raise ValueError(
        f"{builder.name} has no {kind} for the task {task!r}: its features are {sorted(features)}."
    )


def _is_image(feature: Any) -> bool:
    if type(feature) is tfds.features.Tensor:
        shape = feature.shape
        looks_like_one = len(shape) == 2 or (len(shape) == 3 and shape[2] in (1, 3))
        return looks_like_one and None not in shape and feature.np_dtype == np.uint8
    return isinstance(feature, tfds.features.Image) and feature.np_dtype != np.float32


def _is_label(feature: Any) -> bool:
    return isinstance(feature, tfds.features.ClassLabel)


def _is_text(feature: Any) -> bool:
    is_scalar = isinstance(feature, tfds.features.Tensor) and feature.shape == ()
    return is_scalar and np.dtype(feature.np_dtype).kind in "OSU"


def _choose_splits(builder: Builder, is_usable: Callable[[str], bool]) -> tuple[str, str | None]:
    """The split to train on ("train", else the largest), and the one to test on if there is one."""
    sizes = {name: split.num_examples for name, split in sorted(builder.info.splits.items())}
    usable = [name for name, size in sizes.items() if size and is_usable(name)]
    if not usable:
        raise ValueError(f"{builder.name} has no labelled examples in its splits {list(sizes)}.")
    train = max(usable, key=lambda name: (name == "train", name not in _TEST_SPLITS, sizes[name]))
    return train, next((name for name in _TEST_SPLITS if name in usable and name != train), None)


def _image_records(builder: Builder, split: str, image_key: str, label_key: str) -> Records:
    stored, feature = StoredSplit(builder, split), builder.info.features[image_key]
    is_encoded = isinstance(feature, tfds.features.Image)

    def fetch(indices: np.ndarray) -> Iterator[Record]:
        for index, fields in zip(indices, stored.read(indices.tolist()), strict=True):
            name = f"{builder.name}/{split}[{index}]"
            (label,) = fields[label_key].int64_list.value
            if label < 0:
                raise ValueError(f"{name} has no label, though others in its split have.")
            field = fields[image_key]
            (image,) = field.bytes_list.value or [np.array(field.int64_list.value, np.uint8)]
            yield Picture(name, image if is_encoded else feature.decode_example_np(image)), label

    return Records(stored.count, fetch, stored.fingerprint)


def _hold_out(name: str, records: Records) -> tuple[Records, Records]:
    """Shuffles first, as some sets are stored class by class."""
    tested = held_out(records.count, MOST_TEST_IMAGES)
    if not tested:
        raise ValueError(f"{name} has one example, which leaves none for testing.")

    def part(start: int, stop: int) -> Records:
        def fetch(indices: np.ndarray) -> Iterable[Record]:
            return records.fetch(shuffled(start + indices, records.count, seed=0))

        return Records(stop - start, fetch, fingerprint_of(records.fingerprint, start, stop))

    return part(tested, records.count), part(0, tested)


def _documents(stored: StoredSplit, key: str) -> Iterator[str]:
    """Each record's text, after a blank line."""
    for start in range(0, stored.count, _READ_TOGETHER):
        for fields in stored.read(range(stored.count)[start : start + _READ_TOGETHER]):
            (text,) = fields[key].bytes_list.value
            yield "\n\n" + text.decode(errors="replace")


def _write_once(path: Path, documents: Iterable[str], tokenizer: Tokenizer) -> None:
    """The file appears whole or not at all, however many processes ask for it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")
    with FileLock(f"{path}.lock"):
        if not path.exists():
            with partial.open("wb") as file:
                write_tokens(documents, tokenizer, file)
            partial.replace(path)

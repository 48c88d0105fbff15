"""Reading the images and text of prepared sets."""

import shutil
from itertools import chain
from pathlib import Path

import pytest
import tensorflow_datasets as tfds

from flax_xla_ops.training.data import load_dataset
from flax_xla_ops.training.data._images import raw_split
from tests.training.data.helpers import (
    all_targets,
    assert_batches_equal,
    classes_by_shade,
    concat_batches,
)
from tests.training.data.tfds.helpers import (
    CLASSES,
    STORED_AS,
    classes_of,
    image_examples,
    image_features,
    prepare_set,
)


@pytest.mark.parametrize("stored_as", STORED_AS)
def test_images_are_read_decoded_or_streamed(tmp_path, monkeypatch, stored_as):
    splits = {
        "train": image_examples(range(9), stored_as),
        "test": image_examples(range(9, 12), stored_as),
    }
    folder = prepare_set(tmp_path, image_features(stored_as), splits)
    data = load_dataset(folder, task="classify")
    assert (data.shape, data.classes) == ((4, 6, 1), CLASSES)
    assert classes_by_shade(data, data.train) == classes_of(range(9))
    assert classes_by_shade(data, data.test) == classes_of(range(9, 12))
    monkeypatch.setattr(raw_split, "MAX_DECODED_BYTES", 0)
    streamed = load_dataset(folder, task="classify")
    assert_batches_equal(
        *(concat_batches(each.train.batches(4, seed=0, start=2), 5) for each in (data, streamed))
    )
    moved = shutil.move(folder, tmp_path / "moved")
    assert load_dataset(moved, task="classify").fingerprint == streamed.fingerprint


@pytest.mark.parametrize(
    ("names", "tested"),
    [("train", 3), ("validation", 3), ("train test", 3), ("train test validation", 5)],
)
def test_test_examples_are_found_or_held_out(tmp_path, names, tested):
    first, *others = names.split()
    rest = {
        "test": image_examples(range(50, 90), labelled=False),
        "validation": image_examples(range(30, 35)),
    }
    splits = {first: image_examples(range(30))} | {name: rest[name] for name in others}
    data = load_dataset(prepare_set(tmp_path, image_features(), splits), task="classify")
    train, test = classes_by_shade(data, data.train), classes_by_shade(data, data.test)
    assert len(test) == tested
    assert not train.keys() & test.keys()
    assert train | test == classes_of(range(35 if "validation" in others else 30))


def test_unreadable_prepared_files_are_explained(tmp_path):
    folder = Path(prepare_set(tmp_path, image_features(), {"train": image_examples(range(9))}))
    (shard,) = folder.glob("*.array_record*")
    shard.write_bytes(shard.read_bytes()[:200])
    with pytest.raises(OSError, match=r"Cannot read the split 'train' of .*tiny_set"):
        load_dataset(folder, task="classify")
    info = folder / "dataset_info.json"
    info.write_text(info.read_text().replace("array_record", "tfrecord"))
    with pytest.raises(ValueError, match="was not prepared as array_record"):
        load_dataset(folder, task="classify")


@pytest.mark.parametrize("splits", [["train"], ["train", "test"]], ids=" ".join)
def test_text_set(tmp_path, splits):
    features = {"id": tfds.features.Text(), "text": tfds.features.Text()}
    documents = {name: [f"{name} café {number}" for number in range(10)] for name in splits}
    examples = {name: [{"id": "x", "text": text} for text in documents[name]] for name in splits}
    folder = prepare_set(tmp_path, features, examples)
    for _ in "tokenized", "cached":
        data = load_dataset(folder, task="text", context=1, data_dir=tmp_path)
        text = data.tokenizer.decode(all_targets(data.train) + all_targets(data.test))
        assert sorted(filter(None, text.split("\n"))) == sorted(chain(*documents.values()))
    with pytest.raises(ValueError, match="has no image for the task 'classify'"):
        load_dataset(folder, task="classify")

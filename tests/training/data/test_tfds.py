"""TensorFlow Datasets sets, built here. No test may open a socket but to its own server."""

import contextlib
import functools
import gzip
import http.server
import shutil
import socket
import struct
import sys
import threading
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
import tensorflow_datasets as tfds
from filelock import FileLock
from PIL import Image

from flax_xla_ops.training.data import DEFAULT_DATASETS, load_dataset
from flax_xla_ops.training.data._images import records
from flax_xla_ops.training.data._tfds import fashion_mnist
from tests.training.data.test_data import assert_same, joined
from tests.training.data.test_images import contents
from tests.training.data.test_text import targets

CLASSES = ("even", "odd")
STORED_AS = {
    "png": tfds.features.Image(shape=(None, None, 1)),
    "bytes": tfds.features.Tensor(shape=(4, 6, 1), dtype=np.uint8, encoding="bytes"),
    "numbers": tfds.features.Tensor(shape=(4, 6), dtype=np.uint8),
}


@pytest.fixture(autouse=True)
def own_servers(monkeypatch):
    """Refuses and records any other address, as a library may swallow the refusal."""
    allowed, refused = [], []

    def guard(real, address_of):
        def guarded(*arguments, **options):
            if address_of(arguments) not in allowed:
                refused.append(arguments)
                raise OSError("This test has no network.")
            return real(*arguments, **options)

        return guarded

    monkeypatch.setattr(socket, "getaddrinfo", guard(socket.getaddrinfo, lambda given: given[:2]))
    for name in "connect", "connect_ex":
        real = getattr(socket.socket, name)
        monkeypatch.setattr(socket.socket, name, guard(real, lambda given: given[1]))
    yield allowed
    assert not refused


def define(features, splits, **builder_options):
    """A builder of the examples in ``splits``, an iterable for each."""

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


def prepare(folder, features, splits):
    builder = define(features, splits)(data_dir=folder)
    builder.download_and_prepare(file_format="array_record")
    return builder.data_dir


def image_features(stored_as="png"):
    return {"pixels": STORED_AS[stored_as], "kind": tfds.features.ClassLabel(names=CLASSES)}


def images(shades, stored_as="png", labelled=True):
    for shade in shades:
        grey = np.full((4, 6), shade, np.uint8)
        pixels = {"png": Image.fromarray(grey), "bytes": grey[..., None], "numbers": grey}
        yield {"pixels": pixels[stored_as], "kind": shade % 2 if labelled else -1}


def classes_of(shades):
    return {shade: CLASSES[shade % 2] for shade in shades}


@pytest.fixture(scope="module")
def registered():
    """The splits of the set that is named "tiny_set". Each test fills them."""
    splits = {}
    define(image_features(), splits, skip_registration=False)
    return splits


@pytest.mark.parametrize("stored_as", STORED_AS)
def test_images_are_read_decoded_or_streamed(tmp_path, monkeypatch, stored_as):
    splits = {"train": images(range(9), stored_as), "test": images(range(9, 12), stored_as)}
    folder = prepare(tmp_path, image_features(stored_as), splits)
    data = load_dataset(folder, task="classify")
    assert (data.shape, data.classes) == ((4, 6, 1), CLASSES)
    assert contents(data, data.train) == classes_of(range(9))
    assert contents(data, data.test) == classes_of(range(9, 12))
    monkeypatch.setattr(records, "MOST_DECODED_BYTES", 0)
    streamed = load_dataset(folder, task="classify")
    assert_same(*(joined(each.train.batches(4, seed=0, start=2), 5) for each in (data, streamed)))
    moved = shutil.move(folder, tmp_path / "moved")
    assert load_dataset(moved, task="classify").fingerprint == streamed.fingerprint


@pytest.mark.parametrize(
    ("names", "tested"),
    [("train", 3), ("validation", 3), ("train test", 3), ("train test validation", 5)],
)
def test_test_examples_are_found_or_held_out(tmp_path, names, tested):
    first, *others = names.split()
    rest = {"test": images(range(50, 90), labelled=False), "validation": images(range(30, 35))}
    splits = {first: images(range(30))} | {name: rest[name] for name in others}
    data = load_dataset(prepare(tmp_path, image_features(), splits), task="classify")
    train, test = contents(data, data.train), contents(data, data.test)
    assert len(test) == tested
    assert not train.keys() & test.keys()
    assert train | test == classes_of(range(35 if "validation" in others else 30))


def test_unreadable_prepared_files_are_explained(tmp_path):
    folder = Path(prepare(tmp_path, image_features(), {"train": images(range(9))}))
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
    folder = prepare(tmp_path, features, examples)
    for _ in "tokenized", "cached":
        data = load_dataset(folder, task="text", context=1, data_dir=tmp_path)
        text = data.tokenizer.decode(targets(data.train) + targets(data.test))
        assert sorted(filter(None, text.split("\n"))) == sorted(chain(*documents.values()))
    with pytest.raises(ValueError, match="has no image for the task 'classify'"):
        load_dataset(folder, task="classify")


def test_a_named_set_waits_for_whoever_is_preparing_it(tmp_path, registered):
    registered.update(train=images(range(20)))
    found = []
    waiter = threading.Thread(
        target=lambda: found.append(load_dataset("tiny_set", task="classify", data_dir=tmp_path))
    )
    tfds.builder_cls("tiny_set")  # Imports the catalogue, which would outlast the wait.
    with FileLock(tmp_path / "tiny_set.lock"):
        waiter.start()
        waiter.join(0.5)
        assert waiter.is_alive()
        prepare(tmp_path, image_features(), {"train": images(range(100, 110))})
    waiter.join()
    (data,) = found
    assert contents(data, data.train) | contents(data, data.test) == classes_of(range(100, 110))


def test_a_set_that_needs_tensorflow_names_the_extra(tmp_path, monkeypatch, registered, capsys):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    # TFDS encodes an array as a PNG with TensorFlow.
    registered.update(train=images(range(20), stored_as="bytes"))
    with pytest.raises(ValueError, match=r"^Preparing tiny_set needs .*ops\[tensorflow\]'\.$"):
        load_dataset("tiny_set", task="classify", data_dir=tmp_path)
    assert not capsys.readouterr().out
    registered.update(train=images(range(20)))
    assert len(load_dataset("tiny_set", task="classify", data_dir=tmp_path).train) == 18


@pytest.mark.parametrize(
    ("name", "task", "message"),
    [
        ("fashon_mnist", "classify", "Did you mean 'fashion_mnist'"),
        ("notes/missing.txt", "text", "is no file, folder or TensorFlow Datasets name"),
        ("cifar10", "text", "a set of images"),
        ("imdb_reviews", "classify", "has no image"),
        ("imdb_reviews/unknown", "text", "unknown"),
        ("mnist", "segment", "cannot be read for the task 'segment'"),
    ],
)
def test_mistakes_get_one_line_before_any_download(tmp_path, name, task, message):
    with pytest.raises(ValueError, match=message) as error:
        load_dataset(name, task=task, data_dir=tmp_path)
    assert "\n" not in str(error.value)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("task", DEFAULT_DATASETS)
def test_defaults_open_no_socket(task):
    joined(load_dataset(DEFAULT_DATASETS[task], task=task).test.each_once(1), 1)


def write_idx_files(folder):
    """Fashion-MNIST's four files, with ten images each way. Returns the images."""
    folder.mkdir(parents=True)
    pixels = np.random.default_rng(0).integers(256, size=(2, 10, 28, 28, 1), dtype=np.uint8)
    for prefix, part in zip(("train", "t10k"), pixels, strict=True):
        files = {
            "images-idx3": struct.pack(">4I", 2051, 10, 28, 28) + part.tobytes(),
            "labels-idx1": struct.pack(">2I", 2049, 10) + bytes(range(10)),
        }
        for name, data in files.items():
            (folder / f"{prefix}-{name}-ubyte.gz").write_bytes(gzip.compress(data))
    return pixels


@contextlib.contextmanager
def serving(folder):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server.server_address
        finally:
            server.shutdown()


@pytest.mark.parametrize("place", ["downloads/manual/fashion_mnist", "debian", "server"])
def test_fashion_mnist_needs_no_tensorflow(tmp_path, monkeypatch, own_servers, place):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    monkeypatch.setattr(fashion_mnist, "DEBIAN_FOLDER", tmp_path / "debian")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    pixels = write_idx_files(tmp_path / place)
    with serving(tmp_path / place) as (host, port):
        monkeypatch.setattr(fashion_mnist, "OFFICIAL_URL", f"http://{host}:{port}/")
        if place == "server":
            own_servers.append((host, port))
        data = load_dataset("fashion_mnist", task="classify", data_dir=tmp_path)
    for split, want in zip((data.train, data.test), pixels, strict=True):
        got, labels = joined(split.each_once(10))
        np.testing.assert_array_equal(got[np.argsort(labels)], want, strict=True)
    theirs = tfds.builder_cls("fashion_mnist")(data_dir=tmp_path / "unused").info
    assert data.classes == tuple(theirs.features["label"].names)
    assert (tmp_path / theirs.full_name).is_dir()


def test_fashion_mnist_downloads_have_checksums():
    """TFDS checks a download against its catalogue's entry for the same address."""
    urls = tfds.builder_cls("fashion_mnist").url_infos
    assert [url.startswith(fashion_mnist.OFFICIAL_URL) for url in urls] == [True] * 4


def test_a_cut_off_idx_file_is_named(tmp_path):
    folder = tmp_path / "downloads" / "manual" / "fashion_mnist"
    write_idx_files(folder)
    path = folder / "t10k-images-idx3-ubyte.gz"
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(OSError, match=f"{path.name} is not a whole"):
        load_dataset("fashion_mnist", task="classify", data_dir=tmp_path)

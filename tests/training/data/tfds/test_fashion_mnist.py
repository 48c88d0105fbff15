"""Fashion-MNIST, from local files or from a server on loopback."""

import contextlib
import functools
import gzip
import http.server
import struct
import threading

import numpy as np
import pytest
import tensorflow_datasets as tfds

from flax_xla_ops.training.data import load_dataset
from flax_xla_ops.training.data._tfds import fashion_mnist
from tests.training.data.helpers import concat_batches


def write_idx_files(folder):
    """Writes Fashion-MNIST's four files, with ten images in each split, and returns them."""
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
def serve_folder(folder):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server.server_address
        finally:
            server.shutdown()


@pytest.mark.parametrize("place", ["downloads/manual/fashion_mnist", "debian", "server"])
def test_fashion_mnist_needs_no_tensorflow(tmp_path, monkeypatch, allowed_addresses, place):
    monkeypatch.setattr(fashion_mnist, "DEBIAN_FOLDER", tmp_path / "debian")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    pixels = write_idx_files(tmp_path / place)
    with serve_folder(tmp_path / place) as (host, port):
        monkeypatch.setattr(fashion_mnist, "OFFICIAL_URL", f"http://{host}:{port}/")
        if place == "server":
            allowed_addresses.append((host, port))
        data = load_dataset("fashion_mnist", task="classify", data_dir=tmp_path)
    for split, want in zip((data.train, data.test), pixels, strict=True):
        got, labels = concat_batches(split.each_once(10))
        np.testing.assert_array_equal(got[np.argsort(labels)], want, strict=True)
    theirs = tfds.builder_cls("fashion_mnist")(data_dir=tmp_path / "unused").info
    assert data.classes == tuple(theirs.features["label"].names)
    assert (tmp_path / theirs.full_name).is_dir()


def test_fashion_mnist_downloads_have_checksums():
    """TFDS checks a download against its catalogue's entry for the same address."""
    urls = tfds.builder_cls("fashion_mnist").url_infos
    assert [url.startswith(fashion_mnist.OFFICIAL_URL) for url in urls] == [True] * 4


def test_a_truncated_idx_file_is_named(tmp_path):
    folder = tmp_path / "downloads" / "manual" / "fashion_mnist"
    write_idx_files(folder)
    path = folder / "t10k-images-idx3-ubyte.gz"
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(OSError, match=f"{path.name} is not a complete"):
        load_dataset("fashion_mnist", task="classify", data_dir=tmp_path)

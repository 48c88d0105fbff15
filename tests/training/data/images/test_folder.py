"""Folders of images, as people keep them."""

import shutil
import unicodedata

import pytest

from flax_xla_ops.training.data._images import raw_split
from tests.training.data.helpers import classes_by_shade
from tests.training.data.images.helpers import load_folder, make_folder, save_image


def test_untidy_folder(tmp_path):
    root, cafe = tmp_path / ".my photos", unicodedata.normalize("NFD", "café noir")
    wanted = {10: "café noir", 20: "café noir", 30: "café noir", 40: "train", 50: "train"}
    save_image(root / cafe / "IMG 1.JPG", 10, (40, 30), "RGB")
    save_image(root / cafe / "2024" / "été" / "b.png", 20, (9, 200), "RGBA")
    save_image(tmp_path / "elsewhere" / "c.tiff", 30, mode="CMYK")
    (root / cafe / "linked").symlink_to(tmp_path / "elsewhere")
    (root / cafe / "2024" / "loop").symlink_to(root / cafe)
    save_image(root / "train" / "d.gif", 40, mode="P")
    save_image(root / "train" / "e.Bmp", 50)
    for stray in ".cache/a.png", "__MACOSX/train/a.png", "train/.thumbs/a.png", "preview.png":
        save_image(root / stray, 99)
    for junk in ".DS_Store", "train/._d.gif", "train/Thumbs.db", "train/notes.txt":
        (root / junk).write_bytes(b"junk")
    data = load_folder(root)
    assert (data.classes, data.shape) == (("café noir", "train"), (64, 64, 3))
    assert classes_by_shade(data, data.train) | classes_by_shade(data, data.test) == wanted


def test_shape_is_native_unless_forced(tmp_path):
    for name in "a/1.png", "a/2.png", "b/1.png":
        save_image(tmp_path / name, size=(12, 7))
    assert load_folder(tmp_path).shape == (7, 12, 1)
    assert load_folder(tmp_path, channels=3).shape == (7, 12, 3)
    assert load_folder(tmp_path, image_size=(4, 5)).shape == (4, 5, 1)


def test_hold_out_is_a_tenth_of_each_class(tmp_path):
    everything = make_folder(tmp_path, {"a": 40, "b": 20, "c": 2, "d": 1})
    data = load_folder(tmp_path)
    train, test = classes_by_shade(data, data.train), classes_by_shade(data, data.test)
    assert sorted(test.values()) == list("aaaabbc")
    assert train | test == everything
    assert not train.keys() & test.keys()


@pytest.mark.parametrize("name", ["test", "val", "Validation"])
def test_ready_made_splits_are_kept(tmp_path, name):
    train = make_folder(tmp_path / "train", {"a": 2, "b": 2, "c": 2})
    test = make_folder(tmp_path / name, {"a": 1, "c": 2}, first_shade=100)
    save_image(tmp_path / "test" / "unlabelled.png", 200)
    data = load_folder(tmp_path)
    assert (classes_by_shade(data, data.train), classes_by_shade(data, data.test)) == (train, test)


@pytest.mark.parametrize("most_bytes", [0, 2**20], ids=["streamed", "decoded"])
def test_fingerprint_survives_a_move_but_not_a_new_file(tmp_path, monkeypatch, most_bytes):
    monkeypatch.setattr(raw_split, "MAX_DECODED_BYTES", most_bytes)
    make_folder(tmp_path / "here", {"a": 3, "b": 3})
    moved = shutil.copytree(tmp_path / "here", tmp_path / "there", copy_function=shutil.copy)
    first = load_folder(tmp_path / "here").fingerprint
    assert load_folder(moved).fingerprint == first
    assert load_folder(moved, image_size=4).fingerprint != first
    save_image(moved / "b" / "new.png")
    assert load_folder(moved).fingerprint != first


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("1.png 2.png", "two or more classes"),
        ("all/a/1.png all/b/1.png", r"its subfolders are \['all'\]"),
        ("a/1.png a/2.png b/.hidden.png", "b holds no images"),
        ("a/1.png b/1.png", "none for testing"),
        ("train/a/1.png train/b/1.png test/c/1.png", r"has the classes \['c'\]"),
    ],
)
def test_unusable_folders_are_explained(tmp_path, files, message):
    for name in files.split():
        save_image(tmp_path / name)
    with pytest.raises(ValueError, match=message):
        load_folder(tmp_path)

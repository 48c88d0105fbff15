"""Image files and folders, as people keep them."""

import os
import re
import shutil
import threading
import tracemalloc
import unicodedata

import numpy as np
import pytest
from PIL import ExifTags, Image

from flax_xla_ops.training.data import NO_LABEL, load_dataset, read_image
from flax_xla_ops.training.data._images import records
from tests.training.data.test_data import assert_same, joined

NOISE = np.random.default_rng(0).integers(256, size=(6, 10, 3), dtype=np.uint8)


def save(path, shade=0, size=(8, 8), mode="L"):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", size, shade).convert(mode).save(path)


def make_folder(root, counts, first_shade=0):
    """Each image has a shade of its own. Returns the class of each shade."""
    classes = dict(enumerate((n for n, count in counts.items() for _ in range(count)), first_shade))
    for shade, name in classes.items():
        save(root / name / f"{shade}.png", shade)
    return classes


def contents(data, split):
    images, labels = joined(split.each_once(7))
    real = zip(images[labels != NO_LABEL], labels[labels != NO_LABEL], strict=True)
    found = {int(image[0, 0, 0]): data.classes[label] for image, label in real}
    assert len(found) == len(split)
    return found


def load(root, **options):
    return load_dataset(root, task="classify", **options)


@pytest.fixture
def streaming(monkeypatch):
    monkeypatch.setattr(records, "MOST_DECODED_BYTES", 0)


@pytest.mark.parametrize(
    ("name", "mode"),
    [("a.png", "RGB"), ("a.PNG", "RGBA"), ("a.bmp", "RGB"), ("a.gif", "P"), ("a.tif", "CMYK")],
)
def test_lossless_formats_and_modes_give_the_same_pixels(tmp_path, name, mode):
    Image.fromarray(NOISE).convert(mode, palette=Image.Palette.ADAPTIVE).save(tmp_path / name)
    np.testing.assert_array_equal(read_image(tmp_path / name, NOISE.shape), NOISE, strict=True)
    luma = NOISE @ [[0.299], [0.587], [0.114]]
    np.testing.assert_allclose(read_image(tmp_path / name, (6, 10, 1)), luma, atol=0.51)


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_large_jpeg_keeps_its_colour(tmp_path, mode):
    Image.new("RGB", (400, 300), (200, 90, 30)).convert(mode).save(tmp_path / "a.jpg", quality=95)
    image = read_image(tmp_path / "a.jpg", (8, 8, 3))
    np.testing.assert_allclose(image, np.broadcast_to([200, 90, 30], (8, 8, 3)), atol=2)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pgm"])
def test_sixteen_bits_are_scaled_not_clipped(tmp_path, name):
    Image.fromarray(NOISE[..., 0].astype(np.uint16) * 257).save(tmp_path / name)
    got = read_image(tmp_path / name, NOISE.shape)
    np.testing.assert_array_equal(got, NOISE[..., :1].repeat(3, -1), strict=True)


@pytest.mark.parametrize(("name", "mode"), [("a.png", "RGBA"), ("a.png", "LA"), ("a.gif", "RGBA")])
def test_black_drawing_on_nothing_is_laid_on_white(tmp_path, name, mode):
    ink = NOISE[..., 0] > 128
    drawing = np.zeros((6, 10, 4), np.uint8)
    drawing[ink, 3] = 255
    Image.fromarray(drawing).convert(mode).save(tmp_path / name)
    np.testing.assert_array_equal(read_image(tmp_path / name, (6, 10, 1))[..., 0], 255 * ~ink)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_exif_rotation_is_applied(tmp_path, name, orientation, turns):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(np.rot90(NOISE, turns)).save(tmp_path / name, exif=exif, lossless=True)
    np.testing.assert_array_equal(read_image(tmp_path / name, NOISE.shape), NOISE)


def test_the_centre_is_cropped(tmp_path):
    Image.fromarray(NOISE).save(tmp_path / "a.png")
    np.testing.assert_array_equal(read_image(tmp_path / "a.png", (6, 6, 3)), NOISE[:, 2:8])
    np.testing.assert_array_equal(read_image(tmp_path / "a.png", (2, 10, 3)), NOISE[2:4])


def test_untidy_folder(tmp_path):
    root, cafe = tmp_path / ".my photos", unicodedata.normalize("NFD", "café noir")
    wanted = {10: "café noir", 20: "café noir", 30: "café noir", 40: "train", 50: "train"}
    save(root / cafe / "IMG 1.JPG", 10, (40, 30), "RGB")
    save(root / cafe / "2024" / "été" / "b.png", 20, (9, 200), "RGBA")
    save(tmp_path / "elsewhere" / "c.tiff", 30, mode="CMYK")
    (root / cafe / "linked").symlink_to(tmp_path / "elsewhere")
    (root / cafe / "2024" / "loop").symlink_to(root / cafe)
    save(root / "train" / "d.gif", 40, mode="P")
    save(root / "train" / "e.Bmp", 50)
    for stray in ".cache/a.png", "__MACOSX/train/a.png", "train/.thumbs/a.png", "preview.png":
        save(root / stray, 99)
    for junk in ".DS_Store", "train/._d.gif", "train/Thumbs.db", "train/notes.txt":
        (root / junk).write_bytes(b"junk")
    data = load(root)
    assert (data.classes, data.shape) == (("café noir", "train"), (64, 64, 3))
    assert contents(data, data.train) | contents(data, data.test) == wanted


def test_shape_is_native_unless_forced(tmp_path):
    for name in "a/1.png", "a/2.png", "b/1.png":
        save(tmp_path / name, size=(12, 7))
    assert load(tmp_path).shape == (7, 12, 1)
    assert load(tmp_path, channels=3).shape == (7, 12, 3)
    assert load(tmp_path, image_size=(4, 5)).shape == (4, 5, 1)


def test_hold_out_is_a_tenth_of_each_class(tmp_path):
    everything = make_folder(tmp_path, {"a": 40, "b": 20, "c": 2, "d": 1})
    data = load(tmp_path)
    train, test = contents(data, data.train), contents(data, data.test)
    assert sorted(test.values()) == list("aaaabbc")
    assert train | test == everything
    assert not train.keys() & test.keys()


@pytest.mark.parametrize("name", ["test", "val", "Validation"])
def test_ready_made_splits_are_kept(tmp_path, name):
    train = make_folder(tmp_path / "train", {"a": 2, "b": 2, "c": 2})
    test = make_folder(tmp_path / name, {"a": 1, "c": 2}, first_shade=100)
    save(tmp_path / "test" / "unlabelled.png", 200)
    data = load(tmp_path)
    assert (contents(data, data.train), contents(data, data.test)) == (train, test)


@pytest.mark.parametrize("most_bytes", [0, 2**20], ids=["streamed", "decoded"])
def test_fingerprint_survives_a_move_but_not_a_new_file(tmp_path, monkeypatch, most_bytes):
    monkeypatch.setattr(records, "MOST_DECODED_BYTES", most_bytes)
    make_folder(tmp_path / "here", {"a": 3, "b": 3})
    moved = shutil.copytree(tmp_path / "here", tmp_path / "there", copy_function=shutil.copy)
    first = load(tmp_path / "here").fingerprint
    assert load(moved).fingerprint == first
    assert load(moved, image_size=4).fingerprint != first
    save(moved / "b" / "new.png")
    assert load(moved).fingerprint != first


def test_streaming_gives_the_batches_of_decoding_once(tmp_path, monkeypatch):
    for number in range(12):
        (tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        Image.fromarray(NOISE + number).save(tmp_path / "ab"[number % 2] / f"{number}.jpg")
    decoded = load(tmp_path, image_size=64)
    monkeypatch.setattr(records, "MOST_DECODED_BYTES", 0)
    streamed = load(tmp_path, image_size=64)
    assert type(streamed.train) is not type(decoded.train)
    options = {"seed": 3, "start": 5, "rows": slice(1, 4), "augment": ("flip", "shift")}
    assert_same(*(joined(data.train.batches(4, **options), 9) for data in (streamed, decoded)))
    assert_same(*(joined(data.train.each_once(4)) for data in (streamed, decoded)))
    predicted = {read_image(path, decoded.shape).tobytes() for path in tmp_path.glob("*/*")}
    assert {image.tobytes() for image in joined(streamed.train.each_once(5))[0]} < predicted


@pytest.mark.parametrize("damage", [lambda png: b"", lambda png: png[:45], lambda png: b"<html>"])
def test_broken_image_is_named_from_any_thread(tmp_path, streaming, damage):
    make_folder(tmp_path / "train", {"a": 3, "b": 3})
    make_folder(tmp_path / "test", {"a": 1})
    data, before = load(tmp_path), threading.enumerate()
    broken = tmp_path / "train" / "b" / "4.png"
    broken.write_bytes(damage(broken.read_bytes()))
    for read in lambda: list(data.train.batches(2, seed=0)), lambda: load(tmp_path):
        with pytest.raises(OSError, match=re.escape(f"the image {broken}: ")) as error:
            read()
        assert "\n" not in str(error.value)
    assert set(threading.enumerate()) <= set(before)


def test_memory_stays_flat_with_ten_times_the_images(tmp_path, streaming):
    save(tmp_path / "one.png", size=(128, 128), mode="RGB")

    def peak(count):
        for number in range(count):
            (tmp_path / str(count) / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
            os.link(tmp_path / "one.png", tmp_path / f"{count}/{'ab'[number % 2]}/{number}.png")
        tracemalloc.start()
        try:
            assert sum(1 for _ in load(tmp_path / str(count)).train.each_once(2)) > count / 5
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(4)  # The first run also imports Grain.
    assert peak(400) - peak(40) < 0.1 * 360 * 128 * 128 * 3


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
        save(tmp_path / name)
    with pytest.raises(ValueError, match=message):
        load(tmp_path)

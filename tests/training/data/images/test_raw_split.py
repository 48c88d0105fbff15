"""Streaming the images of a split that is too large to decode at once."""

import os
import re
import threading
import tracemalloc

import pytest
from PIL import Image

from flax_xla_ops.training.data import read_image
from flax_xla_ops.training.data._images import raw_split
from tests.training.data.helpers import assert_batches_equal, concat_batches
from tests.training.data.images.helpers import NOISE, load_folder, make_folder, save_image


@pytest.fixture
def streaming(monkeypatch):
    monkeypatch.setattr(raw_split, "MAX_DECODED_BYTES", 0)


def test_streaming_gives_the_batches_of_decoding_once(tmp_path, monkeypatch):
    for number in range(12):
        (tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        Image.fromarray(NOISE + number).save(tmp_path / "ab"[number % 2] / f"{number}.jpg")
    decoded = load_folder(tmp_path, image_size=64)
    monkeypatch.setattr(raw_split, "MAX_DECODED_BYTES", 0)
    streamed = load_folder(tmp_path, image_size=64)
    assert type(streamed.train) is not type(decoded.train)
    options = {"seed": 3, "start": 5, "rows": slice(1, 4), "augment": ("flip", "shift")}
    assert_batches_equal(
        *(concat_batches(data.train.batches(4, **options), 9) for data in (streamed, decoded))
    )
    assert_batches_equal(*(concat_batches(data.train.each_once(4)) for data in (streamed, decoded)))
    predicted = {read_image(path, decoded.shape).tobytes() for path in tmp_path.glob("*/*")}
    assert {image.tobytes() for image in concat_batches(streamed.train.each_once(5))[0]} < predicted


@pytest.mark.parametrize(
    "damage",
    [lambda png: b"", lambda png: png[:45], lambda png: b"<html>"],
    ids=["empty", "truncated", "html"],
)
def test_broken_image_is_named_from_any_thread(tmp_path, streaming, damage):
    make_folder(tmp_path / "train", {"a": 3, "b": 3})
    make_folder(tmp_path / "test", {"a": 1})
    data, before = load_folder(tmp_path), threading.enumerate()
    broken = tmp_path / "train" / "b" / "4.png"
    broken.write_bytes(damage(broken.read_bytes()))
    for read in lambda: list(data.train.batches(2, seed=0)), lambda: load_folder(tmp_path):
        with pytest.raises(OSError, match=re.escape(f"the image {broken}: ")) as error:
            read()
        assert "\n" not in str(error.value)
    assert set(threading.enumerate()) <= set(before)


def test_memory_stays_flat_with_ten_times_the_images(tmp_path, streaming):
    save_image(tmp_path / "one.png", size=(128, 128), mode="RGB")

    def peak(count):
        for number in range(count):
            (tmp_path / str(count) / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
            os.link(tmp_path / "one.png", tmp_path / f"{count}/{'ab'[number % 2]}/{number}.png")
        tracemalloc.start()
        try:
            assert sum(1 for _ in load_folder(tmp_path / str(count)).train.each_once(2)) > count / 5
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(4)  # The first run also imports Grain.
    assert peak(400) - peak(40) < 0.1 * 360 * 128 * 128 * 3

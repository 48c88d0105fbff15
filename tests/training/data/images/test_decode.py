"""Image files of every format, mode and orientation."""

import numpy as np
import pytest
from PIL import ExifTags, Image

from flax_xla_ops.training.data import read_image
from tests.training.data.images.helpers import NOISE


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
def test_transparency_is_composited_on_white(tmp_path, name, mode):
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

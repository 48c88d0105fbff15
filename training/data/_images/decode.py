"""Image files as arrays of one shape."""

import contextlib
import io
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

DEFAULT_SIDE = 64
LARGEST_NATIVE_SIDE = 128
_MODES = {1: "L", 3: "RGB"}


class Picture(NamedTuple):
    """An image, named for error messages. With no ``contents``, the name is its path."""

    name: str
    contents: bytes | np.ndarray | None = None


def read_image(path: str | os.PathLike[str], shape: tuple[int, ...]) -> np.ndarray:
    """Reads an image as training does, to uint8 of ``shape``: ``(height, width, 1 or 3)``.

    It is turned upright, laid on white if it is transparent, scaled until it just covers the
    shape and cropped in the centre.
    """
    if len(shape) != 3 or shape[-1] not in _MODES or min(shape) < 1:
        raise ValueError(f"shape is {shape}. Pass (height, width, channels) with 1 or 3 channels.")
    return decode(Picture(os.fspath(path)), shape)


def decode(picture: Picture, shape: tuple[int, ...]) -> np.ndarray:
    height, width, channels = shape
    with _opened(picture) as image:
        # JPEG decodes far faster at a fraction of its size. Twice the target keeps it sharp.
        image.draft(None, (2 * max(height, width),) * 2)
        ImageOps.exif_transpose(image, in_place=True)
        image = _in_mode(image, _MODES[channels])
        if image.size != (width, height):
            image = ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)
        return np.array(image).reshape(shape)


def fit_mask(mask: np.ndarray, height: int, width: int) -> np.ndarray:
    """Scales and crops a class for each pixel as ``decode`` does the image."""
    image = Image.fromarray(mask.astype(np.int32))
    return np.asarray(ImageOps.fit(image, (width, height), Image.Resampling.NEAREST))


def natural_shape(pictures: Iterable[Picture]) -> tuple[int, int, int]:
    """The images' own size if they share a small one, and one channel if all are grey."""
    default = DEFAULT_SIDE, DEFAULT_SIDE
    sizes, channels = set(), 1
    for picture in pictures:
        with _opened(picture) as image:
            small = max(image.size) <= LARGEST_NATIVE_SIDE
            sizes.add(ImageOps.exif_transpose(image).size if small else default)
            if Image.getmodebase(image.mode) != "L":
                channels = 3
    width, height = sizes.pop() if len(sizes) == 1 else default
    return height, width, channels


@contextlib.contextmanager
def _opened(picture: Picture) -> Iterator[Image.Image]:
    """Pillow decodes on first use, so errors in the body are named too."""
    name, contents = picture
    try:
        if isinstance(contents, np.ndarray):
            yield Image.fromarray(contents[..., 0] if contents.shape[2:] == (1,) else contents)
        else:
            with Image.open(name if contents is None else io.BytesIO(contents)) as image:
                yield image
    except Image.UnidentifiedImageError as error:
        raise OSError(f"Cannot read the image {name}: it is in no known format.") from error
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or error
        raise OSError(f"Cannot read the image {name}: {cause}") from error


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    if image.mode == "F":
        raise ValueError("floating-point pixels have no set range. Save it with 8 or 16 bits.")
    if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8, not scale them.
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:  # The colour under a clear pixel is arbitrary.
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)

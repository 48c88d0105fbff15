"""Decoding images to arrays of one shape."""

import contextlib
import io
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from flax_xla_ops._core.types import Shape

DEFAULT_SIDE = 64
_MAX_NATIVE_SIDE = 128
_MODES = {1: "L", 3: "RGB"}


class RawImage(NamedTuple):
    """An image that has not been decoded or resized.

    Attributes:
        name: Identifies it in error messages.
        contents: A file's bytes or an array of pixels. If ``None``, ``name`` is the file's path.
    """

    name: str
    contents: bytes | np.ndarray | None = None


def read_image(path: str | os.PathLike[str], shape: Shape) -> np.ndarray:
    """Reads an image file as training does.

    The image is rotated by its EXIF tag, composited on white if it is transparent, scaled until
    it just covers the shape, and cropped in the centre.

    Args:
        path: A file in any format that Pillow reads.
        shape: ``(height, width, channels)``, with 1 or 3 channels.

    Returns:
        A uint8 array of ``shape``.

    Raises:
        ValueError: If ``shape`` is not of that form.
        OSError: If the file is missing, or cannot be decoded.

    Examples:
        >>> import tempfile
        >>> from PIL import Image
        >>> from flax_xla_ops.training.data import read_image
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     Image.new("RGB", (40, 30), "orange").save(f"{folder}/photo.png")
        ...     image = read_image(f"{folder}/photo.png", (8, 8, 3))
        >>> image.shape, image[0, 0].tolist()
        ((8, 8, 3), [255, 165, 0])
    """
    if len(shape) != 3 or shape[-1] not in _MODES or min(shape) < 1:
        raise ValueError(f"shape is {shape}. Pass (height, width, channels) with 1 or 3 channels.")
    return decode_image(RawImage(os.fspath(path)), shape)


def decode_image(raw_image: RawImage, shape: Shape) -> np.ndarray:
    height, width, channels = shape
    with _open_image(raw_image) as image:
        # JPEG decodes far faster at a fraction of its size. Twice the target keeps it sharp.
        image.draft(None, (2 * max(height, width),) * 2)
        ImageOps.exif_transpose(image, in_place=True)
        image = _convert_mode(image, _MODES[channels])
        if image.size != (width, height):
            image = ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)
        return np.array(image).reshape(shape)


def resize_mask(mask: np.ndarray, height: int, width: int) -> np.ndarray:
    """Scales and crops a segmentation mask as ``decode_image`` does its image."""
    image = Image.fromarray(mask.astype(np.int32))
    return np.asarray(ImageOps.fit(image, (width, height), Image.Resampling.NEAREST))


def infer_image_shape(raw_images: Iterable[RawImage]) -> tuple[int, int, int]:
    """Returns the images' own size if they share a small one, and one channel if all are grey."""
    default = DEFAULT_SIDE, DEFAULT_SIDE
    sizes, channels = set(), 1
    for raw_image in raw_images:
        with _open_image(raw_image) as image:
            is_small = max(image.size) <= _MAX_NATIVE_SIDE
            sizes.add(ImageOps.exif_transpose(image).size if is_small else default)
            if Image.getmodebase(image.mode) != "L":
                channels = 3
    width, height = sizes.pop() if len(sizes) == 1 else default
    return height, width, channels


@contextlib.contextmanager
def _open_image(raw_image: RawImage) -> Iterator[Image.Image]:
    """Opens an image, and names it in any error. That includes the body, as Pillow is lazy."""
    name, contents = raw_image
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


def _convert_mode(image: Image.Image, mode: str) -> Image.Image:
    if image.mode == "F":
        raise ValueError("floating-point pixels have no set range. Save it with 8 or 16 bits.")
    if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8, not scale them.
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:  # The colour of a transparent pixel is arbitrary.
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)

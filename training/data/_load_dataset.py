"""Choosing the source of a dataset from its name or path."""

import os
import re
from pathlib import Path

from flax_xla_ops.training.data._dataset import Dataset
from flax_xla_ops.training.data._images.folder import load_image_folder
from flax_xla_ops.training.data._samples import (
    fashion_mnist_sample,
    fashion_mnist_scenes,
    read_python_reference,
)
from flax_xla_ops.training.data._text.text_file import read_chunks, tokenize_dataset
from flax_xla_ops.training.data._text.tokenizer import load_tokenizer

DEFAULT_DATASETS = {
    "classify": "fashion-mnist-sample",
    "segment": "fashion-mnist-scenes",
    "text": "python-reference",
}
"""For each task, the dataset that needs no download."""

_TFDS_NAME = re.compile(r"([a-z]\w+:)?[a-zA-Z]\w*(/[\w.=,+-]+)*(:[\d.*]+)?")


def load_dataset(
    name_or_path: str | os.PathLike[str],
    *,
    task: str,
    image_size: int | tuple[int, int] | None = None,
    channels: int | None = None,
    context: int = 64,
    tokenizer_file: str | os.PathLike[str] | None = None,
    data_dir: str | os.PathLike[str] | None = None,
) -> Dataset:
    """Loads a built-in sample, a folder of images, a text file or a TensorFlow Datasets set.

    Args:
        name_or_path: One of ``DEFAULT_DATASETS``, else a path that exists, else a TFDS name.
        task: "classify", "segment" or "text".
        image_size: A side, or ``(height, width)``. By default the images' own size if they
            share one of at most 128 pixels a side, and otherwise 64.
        channels: 1 or 3. By default 1 if the images are all grey.
        context: Tokens in an example of text.
        tokenizer_file: A Hugging Face ``tokenizer.json``. By default each byte is a token.
        data_dir: Where TFDS sets are prepared. By default ``$TFDS_DATA_DIR``, or else
            ``~/.cache/flax_xla_ops/tfds``.

    Returns:
        The dataset. If the source has no test split, about a tenth of it is held out as one,
        up to about 10,000 images or 250,000 tokens.

    Raises:
        ValueError: If the data does not exist, or does not suit the task or the options.
        OSError: If a file cannot be read, or a download failed.

    Examples:
        >>> from flax_xla_ops.training.data import load_dataset
        >>> data = load_dataset("fashion-mnist-sample", task="classify")
        >>> images, labels = next(data.train.batches(8, seed=0, augment={"flip"}))
        >>> images.shape, labels.shape
        ((8, 28, 28, 1), (8,))
    """
    if task not in DEFAULT_DATASETS:
        raise ValueError(f"task is {task!r}. Pass one of {list(DEFAULT_DATASETS)}.")
    if channels not in (None, 1, 3):
        raise ValueError(f"channels is {channels!r}. Pass 1 for grey or 3 for colour.")
    if context < 1:
        raise ValueError(f"context is {context}. Pass 1 or more.")
    size = _normalize_image_size(image_size)
    name = os.fspath(name_or_path)
    path = Path(os.path.expanduser(name))

    def check_task(expected: str, kind: str) -> None:
        if task != expected:
            raise ValueError(f"{name} is {kind}, which suits the task {expected!r}, not {task!r}.")

    if name == DEFAULT_DATASETS["classify"]:
        check_task("classify", "labelled images")
        return fashion_mnist_sample(size, channels)
    if name == DEFAULT_DATASETS["segment"]:
        check_task("segment", "images with masks")
        return fashion_mnist_scenes(size, channels)
    if name == DEFAULT_DATASETS["text"]:
        check_task("text", "text")
        chunks = [read_python_reference()]
        return tokenize_dataset(name, chunks, load_tokenizer(tokenizer_file), context)
    # A folder with a dataset_info.json is a prepared TFDS set.
    if name and path.is_dir() and not (path / "dataset_info.json").exists():
        check_task("classify", "a folder")
        return load_image_folder(path, size, channels)
    if path.is_file():
        check_task("text", "a single file")
        return tokenize_dataset(name, read_chunks(path), load_tokenizer(tokenizer_file), context)
    if not name or not (path.is_dir() or _TFDS_NAME.fullmatch(name)):
        raise ValueError(
            f"{name!r} is no file, folder or TensorFlow Datasets name, "
            f"nor one of {list(DEFAULT_DATASETS.values())}."
        )

    from flax_xla_ops.training.data._tfds.read import load_tfds_images, load_tfds_text

    if task == "text":
        return load_tfds_text(name, data_dir, load_tokenizer(tokenizer_file), context)
    if task == "classify":
        return load_tfds_images(name, data_dir, size, channels)
    raise ValueError(
        f"{name} cannot be read for the task 'segment'. Pass {DEFAULT_DATASETS[task]!r}, "
        "or build a Dataset from arrays of images and masks."
    )


def _normalize_image_size(image_size: int | tuple[int, int] | None) -> tuple[int, int] | None:
    match image_size:
        case None:
            return None
        case int(side) if side > 0:
            return side, side
        case (int(height), int(width)) if height > 0 and width > 0:
            return height, width
    raise ValueError(f"image_size is {image_size!r}. Pass a positive side, or (height, width).")

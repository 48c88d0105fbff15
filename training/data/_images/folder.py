"""A folder of images with a subfolder for each class."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from flax_xla_ops.training.data._dataset import Dataset
from flax_xla_ops.training.data._fingerprint import fingerprint_of
from flax_xla_ops.training.data._holdout import MAX_TEST_IMAGES, holdout_size
from flax_xla_ops.training.data._images.decode import RawImage
from flax_xla_ops.training.data._images.raw_split import RawExample, RawSplit, make_image_dataset

_TRAIN_NAMES = ("train", "training")
_TEST_NAMES = ("test", "testing", "val", "valid", "validation")
_SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")
# Pillow needs a plugin for HEIC. Listing it makes such a photo an error, not a silent omission.
_IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".png", ".gif", ".bmp", ".tif", ".tiff", ".tga"),
    *(".webp", ".avif", ".heic", ".heif", ".pbm", ".pgm", ".ppm", ".pnm"),
)

_FilesByClass = dict[str, list[str]]


def load_image_folder(root: Path, size: tuple[int, int] | None, channels: int | None) -> Dataset:
    """Loads the classes in ``root``, or in its training and test folders if it has them."""
    train_folder, test_folders = _find_split_folders(root)
    train = _list_images_by_class(train_folder)
    if len(train) < 2:
        raise ValueError(
            f"{train_folder} needs a subfolder of images for each of two or more classes, "
            f"but its subfolders are {list(train)}."
        )
    for name, paths in train.items():
        if not paths:
            raise ValueError(f"The class folder {train_folder / name} holds no images.")
    # A test folder with no class folders in it is unlabelled, as in a competition.
    for folder in test_folders:
        if test := {name: paths for name, paths in _list_images_by_class(folder).items() if paths}:
            if unknown := sorted(test.keys() - train.keys()):
                raise ValueError(f"{folder} has the classes {unknown}, which {train_folder} lacks.")
            break
    else:
        train, test = _hold_out(train, root)
    classes = list(train)
    splits = _to_raw_split(train, classes, root), _to_raw_split(test, classes, root)
    return make_image_dataset(*splits, classes, size, channels)


def list_images(folder: Path) -> list[str]:
    """Returns the sorted paths of the image files in ``folder``, at any depth."""
    return sorted(_walk_images(str(folder), frozenset()), key=_normalize_path)


def _find_split_folders(root: Path) -> tuple[Path, list[Path]]:
    """Returns the training folder, and the candidate test folders in order of preference."""
    folders = {name.lower(): folder for name, folder in _list_subfolders(root).items()}
    trains = [folders[name] for name in _TRAIN_NAMES if name in folders]
    tests = [folders[name] for name in _TEST_NAMES if name in folders]
    # Beside "bus" and "car", a folder named "train" is a class and not a split.
    return (trains[0], tests) if trains and (tests or len(folders) == 1) else (root, [])


def _list_images_by_class(folder: Path) -> _FilesByClass:
    return {name: list_images(subfolder) for name, subfolder in _list_subfolders(folder).items()}


def _list_subfolders(folder: Path) -> dict[str, Path]:
    found = (path for path in folder.iterdir() if _is_visible(path.name) and path.is_dir())
    return dict(sorted((_normalize_path(path.name), path) for path in found))


def _walk_images(folder: str, ancestors: frozenset[str]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in ancestors:  # A link back up the tree.
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if not _is_visible(entry.name):
                continue
            if entry.is_dir():
                yield from _walk_images(entry.path, ancestors | {real})
            elif entry.name.lower().endswith(_IMAGE_SUFFIXES):
                yield entry.path


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in _SYSTEM_FOLDERS


def _normalize_path(path: str) -> str:
    """Returns the same string on every system. macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", path.replace(os.sep, "/"))


def _hold_out(files: _FilesByClass, root: Path) -> tuple[_FilesByClass, _FilesByClass]:
    """Splits the same fraction off each class for testing.

    Files are chosen by a hash of their names, so adding one moves at most one other.
    """
    total = sum(map(len, files.values()))
    train, test = {}, {}
    for name, paths in files.items():
        count = holdout_size(len(paths), MAX_TEST_IMAGES * len(paths) // total)
        paths = sorted(
            paths, key=lambda path: fingerprint_of(_normalize_path(os.path.basename(path)))
        )
        test[name], train[name] = paths[:count], paths[count:]
    if not any(test.values()):
        raise ValueError(f"{root} has one image of each class, which leaves none for testing.")
    return train, test


def _to_raw_split(files: _FilesByClass, classes: list[str], root: Path) -> RawSplit:
    paths = [path for name in classes for path in files.get(name, ())]
    labels = np.repeat(np.arange(len(classes)), [len(files.get(name, ())) for name in classes])

    def fetch(indices: np.ndarray) -> list[RawExample]:
        return [(RawImage(paths[index]), labels[index]) for index in indices]

    # Names and sizes only: copying changes timestamps, and reading every file takes an epoch.
    fingerprint = ""
    for path in paths:
        name = _normalize_path(os.path.relpath(path, root))
        fingerprint = fingerprint_of(fingerprint, name, os.path.getsize(path))
    return RawSplit(len(paths), fetch, fingerprint)

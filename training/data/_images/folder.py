"""A folder of images with a subfolder for each class."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from flax_xla_ops.training.data._dataset import MOST_TEST_IMAGES, Dataset, held_out
from flax_xla_ops.training.data._images.decode import Picture
from flax_xla_ops.training.data._images.records import Record, Records, image_dataset
from flax_xla_ops.training.data._split import fingerprint_of

_TRAIN_NAMES = ("train", "training")
_TEST_NAMES = ("test", "testing", "val", "valid", "validation")
_SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")
# Pillow needs a plugin for HEIC. Listing it gets such a photo named, not silently left out.
_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".png", ".gif", ".bmp", ".tif", ".tiff", ".tga"),
    *(".webp", ".avif", ".heic", ".heif", ".pbm", ".pgm", ".ppm", ".pnm"),
)

Files = dict[str, list[str]]  # The paths of each class's images.


def folder_dataset(root: Path, size: tuple[int, int] | None, channels: int | None) -> Dataset:
    train_folder, test_folders = _layout(root)
    train = _files_by_class(train_folder)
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
        if test := {name: paths for name, paths in _files_by_class(folder).items() if paths}:
            if unknown := sorted(test.keys() - train.keys()):
                raise ValueError(f"{folder} has the classes {unknown}, which {train_folder} lacks.")
            break
    else:
        train, test = _hold_out(train, root)
    classes = list(train)
    splits = _records(train, classes, root), _records(test, classes, root)
    return image_dataset(*splits, classes, size, channels)


def images_in(folder: Path) -> list[str]:
    """The image files at any depth, in order."""
    return sorted(_images_under(str(folder), frozenset()), key=_portable)


def _layout(root: Path) -> tuple[Path, list[Path]]:
    """The folder of training classes, and those that may hold test classes, best first."""
    folders = {name.lower(): folder for name, folder in _subfolders(root).items()}
    trains = [folders[name] for name in _TRAIN_NAMES if name in folders]
    tests = [folders[name] for name in _TEST_NAMES if name in folders]
    # Beside "bus" and "car", "train" is a class.
    return (trains[0], tests) if trains and (tests or len(folders) == 1) else (root, [])


def _files_by_class(folder: Path) -> Files:
    return {name: images_in(subfolder) for name, subfolder in _subfolders(folder).items()}


def _subfolders(folder: Path) -> dict[str, Path]:
    found = (path for path in folder.iterdir() if _is_shown(path.name) and path.is_dir())
    return dict(sorted((_portable(path.name), path) for path in found))


def _images_under(folder: str, ancestors: frozenset[str]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in ancestors:  # A link back up the tree.
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if not _is_shown(entry.name):
                continue
            if entry.is_dir():
                yield from _images_under(entry.path, ancestors | {real})
            elif entry.name.lower().endswith(_SUFFIXES):
                yield entry.path


def _is_shown(name: str) -> bool:
    return not name.startswith(".") and name not in _SYSTEM_FOLDERS


def _portable(path: str) -> str:
    """One spelling of a path on every system: macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", path.replace(os.sep, "/"))


def _hold_out(files: Files, root: Path) -> tuple[Files, Files]:
    """The same share of each class, chosen by name, so a new file moves at most one other."""
    total = sum(map(len, files.values()))
    train, test = {}, {}
    for name, paths in files.items():
        count = held_out(len(paths), MOST_TEST_IMAGES * len(paths) // total)
        paths = sorted(paths, key=lambda path: fingerprint_of(_portable(os.path.basename(path))))
        test[name], train[name] = paths[:count], paths[count:]
    if not any(test.values()):
        raise ValueError(f"{root} has one image of each class, which leaves none for testing.")
    return train, test


def _records(files: Files, classes: list[str], root: Path) -> Records:
    paths = [path for name in classes for path in files.get(name, ())]
    labels = np.repeat(np.arange(len(classes)), [len(files.get(name, ())) for name in classes])

    def fetch(indices: np.ndarray) -> list[Record]:
        return [(Picture(paths[index]), labels[index]) for index in indices]

    # Times change when a folder is copied, and reading every file would take an epoch.
    fingerprint = ""
    for path in paths:
        name = _portable(os.path.relpath(path, root))
        fingerprint = fingerprint_of(fingerprint, name, os.path.getsize(path))
    return Records(len(paths), fetch, fingerprint)

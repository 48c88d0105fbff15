"""Finding a TensorFlow Datasets set, and preparing it once for random access."""

import contextlib
import difflib
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

import tensorflow_datasets as tfds
from filelock import FileLock

from flax_xla_ops.training.data._tfds.fashion_mnist import FashionMnist

Builder: TypeAlias = tfds.core.DatasetBuilder
_FORMAT = tfds.core.FileFormat.ARRAY_RECORD
# Not TFDS's own folder: tf.data cannot read this format, and a set has one place in a folder.
_DEFAULT_DATA_DIR = "~/.cache/flax_xla_ops/tfds"


def data_folder(data_dir: str | os.PathLike[str] | None) -> Path:
    return Path(data_dir or os.environ.get("TFDS_DATA_DIR") or _DEFAULT_DATA_DIR).expanduser()


def find_builder(name: str, folder: Path) -> Builder:
    """The builder of a named set, or of the prepared set in the folder ``name``."""
    path = Path(name).expanduser()
    with _explained(name):
        if path.is_dir():
            return tfds.builder_from_directory(path)
        if name in (FashionMnist.name, f"{FashionMnist.name}:{FashionMnist.VERSION}"):
            return FashionMnist(data_dir=folder)
        with contextlib.suppress(tfds.core.DatasetNotFoundError):
            return tfds.builder(name, data_dir=folder)
    known = tfds.list_builders(with_community_datasets=False)
    hint = "".join(f" Did you mean {near!r}?" for near in difflib.get_close_matches(name, known, 1))
    raise ValueError(f"{name!r} is no file, folder or TensorFlow Datasets name.{hint}")


def prepared(builder: Builder, folder: Path) -> Builder:
    """The set as it is on disk. Of several processes, one prepares it while the others wait."""
    if not builder.data_path.exists():  # It appears only when it is whole.
        folder.mkdir(parents=True, exist_ok=True)
        config = tfds.download.DownloadConfig(try_download_gcs=False)
        with FileLock(folder / f"{builder.name}.lock"), _explained(builder.name):
            builder.download_and_prepare(download_config=config, file_format=_FORMAT)
    with _explained(builder.name):
        on_disk = tfds.builder_from_directory(builder.data_dir)
    if _FORMAT not in on_disk.info.available_file_formats():
        raise ValueError(
            f"{builder.data_dir} was not prepared as {_FORMAT.value}, which shuffling needs. "
            "Pass the set's name with another data_dir."
        )
    return on_disk


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    """TFDS prints banners, and runs each set's own code, which may raise anything."""
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    except Exception as error:
        if "tensorflow" in _missing_modules(error):
            raise ValueError(
                f"Preparing {name} needs TensorFlow: pip install 'flax-xla-ops[tensorflow]'."
            ) from error
        kind = OSError if isinstance(error, OSError | tfds.download.DownloadError) else ValueError
        raise kind(f"Cannot prepare {name}: {' '.join(str(error).split())}") from error


def _missing_modules(error: BaseException | None) -> Iterator[str | None]:
    while error is not None:
        if isinstance(error, ImportError):
            yield error.name
        error = error.__cause__ or error.__context__

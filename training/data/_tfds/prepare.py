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
# Not TFDS's own folder: tf.data cannot read this format, and a folder holds a set only once.
_DEFAULT_DATA_DIR = "~/.cache/flax_xla_ops/tfds"


def resolve_data_dir(data_dir: str | os.PathLike[str] | None) -> Path:
    return Path(data_dir or os.environ.get("TFDS_DATA_DIR") or _DEFAULT_DATA_DIR).expanduser()


def find_builder(name: str, folder: Path) -> Builder:
    """Returns the builder of a named set, or of the prepared set in the folder ``name``."""
    path = Path(name).expanduser()
    with _translate_errors(name):
        if path.is_dir():
            return tfds.builder_from_directory(path)
        if name in (FashionMnist.name, f"{FashionMnist.name}:{FashionMnist.VERSION}"):
            return FashionMnist(data_dir=folder)
        with contextlib.suppress(tfds.core.DatasetNotFoundError):
            return tfds.builder(name, data_dir=folder)
    known = tfds.list_builders(with_community_datasets=False)
    matches = difflib.get_close_matches(name, known, n=1)
    hint = f" Did you mean {matches[0]!r}?" if matches else ""
    raise ValueError(f"{name!r} is no file, folder or TensorFlow Datasets name.{hint}")


def prepare_once(builder: Builder, folder: Path) -> Builder:
    """Prepares a set unless it is on disk already, and returns a builder that reads it.

    Of several processes, one prepares it while the others wait.
    """
    if not builder.data_path.exists():  # It appears only when it is complete.
        folder.mkdir(parents=True, exist_ok=True)
        config = tfds.download.DownloadConfig(try_download_gcs=False)
        with FileLock(folder / f"{builder.name}.lock"), _translate_errors(builder.name):
            builder.download_and_prepare(download_config=config, file_format=_FORMAT)
    with _translate_errors(builder.name):
        on_disk = tfds.builder_from_directory(builder.data_dir)
    if _FORMAT not in on_disk.info.available_file_formats():
        raise ValueError(
            f"{builder.data_dir} was not prepared as {_FORMAT.value}, which shuffling needs. "
            "Pass the set's name with another data_dir."
        )
    return on_disk


@contextlib.contextmanager
def _translate_errors(name: str) -> Iterator[None]:
    """Hides TFDS's banners, and turns whatever a set's own code raises into a one-line error."""
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    except Exception as error:
        if "tensorflow" in _missing_modules(error):
            raise ValueError(
                f"Preparing {name} needs TensorFlow: pip install 'flax-xla-ops[tensorflow]'."
            ) from error
        error_type = (
            OSError if isinstance(error, OSError | tfds.download.DownloadError) else ValueError
        )
        raise error_type(f"Cannot prepare {name}: {' '.join(str(error).split())}") from error


def _missing_modules(error: BaseException | None) -> Iterator[str | None]:
    while error is not None:
        if isinstance(error, ImportError):
            yield error.name
        error = error.__cause__ or error.__context__

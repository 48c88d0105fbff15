"""Claiming a folder for a run, so that only one trains in it at a time."""

import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from flax_xla_ops.training._run_dir.files import (
    CHECKPOINTS_DIR,
    CURVES_FILE,
    LOCK_FILE,
    METRICS_FILE,
    SETTINGS_FILE,
    atomic_write,
)
from flax_xla_ops.training._run_dir.settings import Settings, check_same_run, write_settings


@contextmanager
def lock_run_dir(folder: Path, settings: Settings, files: Mapping[str, Path]) -> Iterator[None]:
    """Locks ``folder`` for a new or resumed run, and writes ``settings`` and ``files`` into it.

    A run that ends with no results is removed, so that a mistake in the options does not claim
    the folder.
    """
    existed = folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(
            f"out is {str(folder)!r}, where no folder can be made ({error.strerror}). "
            "Choose another path."
        ) from error
    try:
        lock = filelock.FileLock(folder / LOCK_FILE).acquire(blocking=False)
    except filelock.Timeout:
        raise BlockingIOError(
            f"Another run is training in {folder} right now. Stop it, or choose another folder."
        ) from None

    with lock:
        outputs = (*files, METRICS_FILE, CURVES_FILE, CHECKPOINTS_DIR)
        if (folder / SETTINGS_FILE).exists():
            check_same_run(folder, settings)
        elif foreign := [name for name in outputs if (folder / name).exists()]:
            raise FileExistsError(
                f"{folder} holds {foreign[0]}, which is not from a run of ours. "
                "Choose another folder."
            )
        try:
            write_settings(folder, settings)
            for name, source in files.items():
                atomic_write(folder / name, source.read_bytes())
            yield
        finally:
            if not _has_results(folder):
                _remove_run(folder, (*outputs, SETTINGS_FILE, LOCK_FILE), keep_folder=existed)


def _has_results(folder: Path) -> bool:
    metrics = folder / METRICS_FILE
    has_metrics = metrics.exists() and metrics.stat().st_size > 0
    return has_metrics or any(folder.glob(f"{CHECKPOINTS_DIR}/*"))


def _remove_run(folder: Path, names: Iterable[str], *, keep_folder: bool) -> None:
    shutil.rmtree(folder / CHECKPOINTS_DIR, ignore_errors=True)
    with suppress(OSError):
        for name in names:
            (folder / name).unlink(missing_ok=True)
        if not keep_folder:
            folder.rmdir()

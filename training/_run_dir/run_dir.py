"""A run's folder: which run it holds, and that only one trains in it at a time."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

FORMAT = 1
"""Of ``run.json`` and of the checkpoints. A new one needs a migration from each before it."""

SETTINGS, METRICS, CURVES = "run.json", "metrics.jsonl", "curves.png"
CHECKPOINTS, TOKENIZER = "checkpoints", "tokenizer.json"
RUNS = "runs"
"""Where the command line puts them by default."""
MAKE_ROOM = "Make room there, and run the same again."
_LOCK = ".lock"
_MAY_CHANGE = ("options.checkpoint_every", "about.found_at.")


def read_settings(folder: Path) -> dict[str, Any]:
    path = folder / SETTINGS
    if not path.is_file():
        raise FileNotFoundError(f"{folder} holds no run: it has no {SETTINGS}.")
    try:
        settings = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}.") from error
    check_format(settings, path)
    return settings


def check_format(about: Any, path: Path) -> None:
    found = about.get("format") if isinstance(about, dict) else None
    if found != FORMAT:
        raise ValueError(
            f"{path} has format {found!r}, and this release of flax_xla_ops reads {FORMAT}. "
            "It was written by a later release, or by another program."
        )


@contextmanager
def lock_run_dir(
    folder: Path, settings: dict[str, Any], files: Mapping[str, Path]
) -> Iterator[None]:
    """Holds ``folder`` for a run with these settings, new or resumed, and copies ``files`` in."""
    was_there = folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(
            f"out is {str(folder)!r}, where no folder can be made ({error.strerror}). "
            "Choose another path."
        ) from error
    try:
        held = filelock.FileLock(folder / _LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise BlockingIOError(
            f"Another run is training in {folder} right now. Stop it, or choose another folder."
        ) from None

    with held:
        owned = (*files, METRICS, CURVES, CHECKPOINTS)
        if (folder / SETTINGS).exists():
            _check_same(folder, comparable(read_settings(folder)), comparable(settings))
        elif taken := [name for name in owned if (folder / name).exists()]:
            raise FileExistsError(
                f"{folder} holds {taken[0]}, which is not from a run of ours. "
                "Choose another folder."
            )
        try:
            atomic_write(folder / SETTINGS, json.dumps(settings, indent=2).encode())
            for name, source in files.items():
                atomic_write(folder / name, source.read_bytes())
            yield
        finally:
            if not _has_results(folder):  # so a mistake in the options does not claim it
                _clear(folder, (*owned, SETTINGS, _LOCK), remove=not was_there)


def comparable(settings: dict[str, Any]) -> dict[str, Any]:
    """Those that must stay the same throughout a run, by their dotted names."""
    pairs = _flat(json.loads(json.dumps(settings, sort_keys=True)))
    return {name: value for name, value in pairs if not name.startswith(_MAY_CHANGE)}


def _check_same(folder: Path, before: dict[str, Any], now: dict[str, Any]) -> None:
    if changed := [name for name in before | now if before.get(name) != now.get(name)]:
        first = ", ".join(
            f"{name.rpartition('.')[2]} {before.get(name)!r} (now {now.get(name)!r})"
            for name in changed[:3]
        )
        raise ValueError(
            f"{folder} holds a run with other settings: {first}. "
            "Repeat its settings to resume it, or choose another folder."
        )


def _flat(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def atomic_write(path: Path, content: bytes) -> None:
    if path.is_file() and path.read_bytes() == content:
        return
    draft = path.with_name(f".{path.name}.draft")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    except OSError as error:
        raise OSError(f"{path} could not be written: {error.strerror}. {MAKE_ROOM}") from error
    finally:
        draft.unlink(missing_ok=True)


def _has_results(folder: Path) -> bool:
    metrics = folder / METRICS
    return (metrics.exists() and metrics.stat().st_size > 0) or any(folder.glob(f"{CHECKPOINTS}/*"))


def _clear(folder: Path, names: tuple[str, ...], *, remove: bool) -> None:
    shutil.rmtree(folder / CHECKPOINTS, ignore_errors=True)
    with suppress(OSError):
        for name in names:
            (folder / name).unlink(missing_ok=True)
        if remove:
            folder.rmdir()

"""``run.json``: the settings that identify a run, and that must match for it to resume."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

from flax_xla_ops.training._run_dir.files import SETTINGS_FILE, atomic_write

Settings: TypeAlias = dict[str, Any]

FORMAT = 1
"""The version of ``run.json`` and the checkpoints. A new one needs a migration from each before."""

_MAY_CHANGE_ON_RESUME = ("options.checkpoint_every", "about.found_at.")


def read_settings(folder: Path) -> Settings:
    path = folder / SETTINGS_FILE
    if not path.is_file():
        raise FileNotFoundError(f"{folder} holds no run: it has no {SETTINGS_FILE}.")
    try:
        settings = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}.") from error
    check_format(settings, path)
    return settings


def write_settings(folder: Path, settings: Settings) -> None:
    atomic_write(folder / SETTINGS_FILE, json.dumps(settings, indent=2).encode())


def check_format(stored: object, path: Path) -> None:
    """Raises unless the JSON that was read from ``path`` has this release's format."""
    version = stored.get("format") if isinstance(stored, dict) else None
    if version != FORMAT:
        raise ValueError(
            f"{path} has format {version!r}, and this release of flax_xla_ops reads {FORMAT}. "
            "It was written by a later release, or by another program."
        )


def check_same_run(folder: Path, settings: Settings) -> None:
    """Raises unless the run in ``folder`` can resume with ``settings``."""
    old, new = fixed_settings(read_settings(folder)), fixed_settings(settings)
    if changed := [name for name in old | new if old.get(name) != new.get(name)]:
        differences = ", ".join(
            f"{name.rpartition('.')[2]} {old.get(name)!r} (now {new.get(name)!r})"
            for name in changed[:3]
        )
        raise ValueError(
            f"{folder} holds a run with other settings: {differences}. "
            "Repeat its settings to resume it, or choose another folder."
        )


def fixed_settings(settings: Settings) -> dict[str, Any]:
    """Returns the settings that cannot change during a run, keyed by their dotted names."""
    as_stored = json.loads(json.dumps(settings, sort_keys=True))
    return {
        name: value
        for name, value in _flatten(as_stored)
        if not name.startswith(_MAY_CHANGE_ON_RESUME)
    }


def _flatten(settings: Settings, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value

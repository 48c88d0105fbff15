"""``metrics.jsonl``, and ``curves.png`` drawn from it."""

import io
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import TypeAlias

from flax_xla_ops.training._run_dir.files import (
    CURVES_FILE,
    DISK_FULL_ADVICE,
    METRICS_FILE,
    atomic_write,
)

Record: TypeAlias = dict[str, float]
"""One step's number and metrics."""


class MetricsLog:
    """A run's records, in memory and, if ``writable``, in ``metrics.jsonl``.

    It starts with the stored records up to ``step``. Later ones belong to steps that will run
    again, so a writable log truncates them.
    """

    def __init__(self, folder: Path, step: int, *, writable: bool) -> None:
        self._path, self._writable = folder / METRICS_FILE, writable
        lines = self._path.read_bytes().splitlines(keepends=True) if self._path.exists() else []
        complete = takewhile(lambda line: line.endswith(b"\n"), lines[:step])
        self.records: list[Record] = list(
            takewhile(lambda r: r["step"] <= step, map(self._parse_line, complete))
        )
        self._size = sum(map(len, lines[: len(self.records)]))
        if writable and lines:
            os.truncate(self._path, self._size)

    def _parse_line(self, line: bytes) -> Record:
        with suppress(ValueError):
            if isinstance(record := json.loads(line), dict) and "step" in record:
                return record
        raise ValueError(f"{self._path} has a damaged line, {line[:60]!r}. Fix or delete it.")

    def append(self, record: Record, *, fsync: bool) -> None:
        """Adds a record. ``fsync`` waits for the disk, so that no checkpoint outruns the log."""
        self.records.append(record)
        if not self._writable:
            return
        line = json.dumps(record).encode() + b"\n"
        try:
            with self._path.open("ab") as file:
                file.write(line)
                if fsync:
                    file.flush()
                    os.fsync(file.fileno())
        except OSError as error:
            if self._path.exists():
                os.truncate(self._path, self._size)
            raise OSError(
                f"Step {record['step']} could not be written to {self._path}: {error.strerror}. "
                + DISK_FULL_ADVICE
            ) from error
        self._size += len(line)


def plot_curves(history: Sequence[Record], folder: Path) -> None:
    """Plots the loss and the accuracy against the step, in ``curves.png``."""
    from matplotlib.figure import Figure  # Takes a second, which a failed start need not wait for.

    def get_series(name: str) -> tuple[list[float], list[float]]:
        records = [record for record in history if name in record]
        return [record["step"] for record in records], [record[name] for record in records]

    names = [name for name in ("loss", "accuracy") if get_series(name)[0]]
    figure = Figure(figsize=(5 * len(names), 3.8), layout="constrained")
    for name, axes in zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True):
        axes.plot(*get_series(name), linewidth=0.8, alpha=0.5, label="training batch")
        axes.plot(*get_series(f"test_{name}"), "o-", label="test set")
        axes.set(xlabel="step", title=name.capitalize(), ylim=(0, None if name == "loss" else 1.02))
        axes.legend()
    figure.savefig(png := io.BytesIO(), format="png", dpi=120)
    atomic_write(folder / CURVES_FILE, png.getvalue())

"""``metrics.jsonl``, and ``curves.png`` drawn from it."""

import io
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import TypeAlias

from flax_xla_ops.training._run_dir.run_dir import CURVES, MAKE_ROOM, METRICS, atomic_write

Record: TypeAlias = dict[str, float]


class Metrics:
    """One record for each step, from those up to ``step`` that the folder holds.

    Later ones are from steps that will be taken again. Only the process that ``writes`` drops them.
    """

    def __init__(self, folder: Path, step: int, *, writes: bool) -> None:
        self._path, self._writes = folder / METRICS, writes
        lines = self._path.read_bytes().splitlines(keepends=True) if self._path.exists() else []
        whole = takewhile(lambda line: line.endswith(b"\n"), lines[:step])
        self.records: list[Record] = list(
            takewhile(lambda r: r["step"] <= step, map(self._parsed, whole))
        )
        self._size = sum(map(len, lines[: len(self.records)]))
        if writes and lines:
            os.truncate(self._path, self._size)

    def _parsed(self, line: bytes) -> Record:
        with suppress(ValueError):
            if isinstance(record := json.loads(line), dict) and "step" in record:
                return record
        raise ValueError(f"{self._path} has a damaged line, {line[:60]!r}. Mend or delete it.")

    def add(self, record: Record, *, durably: bool) -> None:
        """``durably`` waits for the disk, so that no checkpoint gets ahead of its records."""
        self.records.append(record)
        if not self._writes:
            return
        line = json.dumps(record).encode() + b"\n"
        try:
            with self._path.open("ab") as file:
                file.write(line)
                if durably:
                    file.flush()
                    os.fsync(file.fileno())
        except OSError as error:
            if self._path.exists():
                os.truncate(self._path, self._size)
            raise OSError(
                f"Step {record['step']} could not be written to {self._path}: {error.strerror}. "
                + MAKE_ROOM
            ) from error
        self._size += len(line)


def plot_curves(history: Sequence[Record], folder: Path) -> None:
    """Draws the loss and the accuracy against the step."""
    from matplotlib.figure import Figure  # a second that a refused run need not wait for

    def series(name: str) -> tuple[list[float], list[float]]:
        records = [record for record in history if name in record]
        return [record["step"] for record in records], [record[name] for record in records]

    names = [name for name in ("loss", "accuracy") if series(name)[0]]
    figure = Figure(figsize=(5 * len(names), 3.8), layout="constrained")
    for name, axes in zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True):
        axes.plot(*series(name), linewidth=0.8, alpha=0.5, label="training batch")
        axes.plot(*series(f"test_{name}"), "o-", label="test set")
        axes.set(xlabel="step", title=name.capitalize(), ylim=(0, None if name == "loss" else 1.02))
        axes.legend()
    figure.savefig(picture := io.BytesIO(), format="png", dpi=120)
    atomic_write(folder / CURVES, picture.getvalue())

"""What a run leaves in its folder: ``metrics.jsonl`` and ``curves.png``."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from matplotlib.figure import Figure

Record: TypeAlias = dict[str, float]
METRICS, CURVES = "metrics.jsonl", "curves.png"


@contextmanager
def recording(folder: Path) -> Iterator[Callable[[Record], None]]:
    """Yields a function that appends one line of metrics. An earlier run is never touched."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(
            f"out is {str(folder)!r}, where no folder can be made ({error.strerror}). "
            "Choose another path."
        ) from error
    path = folder / METRICS
    try:
        file = path.open("x", encoding="utf-8", buffering=1)
    except FileExistsError:
        raise FileExistsError(
            f"out is {str(folder)!r}, which already holds a run. Choose another folder."
        ) from None
    try:
        with file:
            yield lambda record: print(json.dumps(record), file=file)
    finally:
        if path.stat().st_size == 0:  # a run that never began should not claim the folder
            path.unlink()


def plot_curves(history: Sequence[Record], folder: Path) -> None:
    """Draws the loss and the accuracies against the step."""

    def series(name: str) -> tuple[list[float], list[float]]:
        records = [record for record in history if name in record]
        return [record["step"] for record in records], [record[name] for record in records]

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    loss, accuracy = figure.subplots(1, 2)
    loss.plot(*series("loss"), linewidth=0.8)
    loss.set(xlabel="step", title="Training loss", ylim=(0, None))
    accuracy.plot(*series("accuracy"), linewidth=0.8, alpha=0.5, label="training batch")
    accuracy.plot(*series("test_accuracy"), "o-", label="test set")
    accuracy.set(xlabel="step", title="Accuracy", ylim=(0, 1.02))
    accuracy.legend(loc="lower right")
    figure.savefig(folder / CURVES, dpi=120)

"""Status messages and the progress bar. Only process 0 prints them."""

import sys
import time
from collections.abc import Iterator

import jax
from tqdm.auto import tqdm

from flax_xla_ops.training._run_dir.metrics import Record
from flax_xla_ops.training.data import Batch
from flax_xla_ops.training.options import Options

_BAR_FORMAT = "{percentage:3.0f}% |{bar}| step {n}/{total}{postfix}, {remaining} left"


def print_status(message: str) -> None:
    if jax.process_index() == 0:
        tqdm.write(message, file=sys.stderr)


class ProgressBar:
    """Shows the loss and throughput. Timing starts after the first step, which compiles."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._bar: tqdm | None = None
        self._start_time = self._data_seconds = 0.0
        self._num_examples = 0

    def timed_next(self, batches: Iterator[Batch]) -> Batch:
        """Returns the next batch, and records the time spent waiting for it."""
        start = time.perf_counter()
        batch = next(batches)
        self._data_seconds += time.perf_counter() - start
        return batch

    def update(self, record: Record) -> None:
        if self._bar is None:
            self._start_time, self._data_seconds = time.perf_counter(), 0.0
            self._bar = tqdm(
                total=self._options.steps,
                initial=record["step"],
                bar_format=_BAR_FORMAT,
                mininterval=0.5 if sys.stderr.isatty() else 10,
                disable=jax.process_index() != 0,
            )
            return
        self._num_examples += self._options.batch_size
        elapsed = time.perf_counter() - self._start_time
        self._bar.set_postfix_str(
            f"loss {record['loss']:.3f}, {self._num_examples / elapsed:,.0f} examples/s, "
            f"{self._data_seconds / elapsed:.1%} waiting for data",
            refresh=False,
        )
        self._bar.update()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

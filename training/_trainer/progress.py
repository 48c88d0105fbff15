"""What a run tells the person who watches it. Only the first process speaks."""

import sys
import time
from collections.abc import Iterator
from typing import TypeVar

import jax
from tqdm.auto import tqdm

from flax_xla_ops.training._run_dir.metrics import Record
from flax_xla_ops.training.options import Options

Item = TypeVar("Item")
_BAR = "{percentage:3.0f}% |{bar}| step {n}/{total}{postfix}, {remaining} left"


def say(message: str) -> None:
    if jax.process_index() == 0:
        tqdm.write(message, file=sys.stderr)


class Progress:
    """A bar whose clock starts after the first step, which compiles."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._bar: tqdm | None = None
        self._started = self._waited = 0.0

    def next_of(self, batches: Iterator[Item]) -> Item:
        """The next batch, timed."""
        start = time.perf_counter()
        batch = next(batches)
        self._waited += time.perf_counter() - start
        return batch

    def show(self, record: Record) -> None:
        if self._bar is None:
            self._started, self._waited = time.perf_counter(), 0.0
            self._bar = tqdm(
                total=self._options.steps,
                initial=record["step"],
                bar_format=_BAR,
                mininterval=0.5 if sys.stderr.isatty() else 10,
                disable=jax.process_index() != 0,
            )
            self._examples = 0
            return
        self._examples += self._options.batch_size
        elapsed = time.perf_counter() - self._started
        self._bar.set_postfix_str(
            f"loss {record['loss']:.3f}, {self._examples / elapsed:,.0f} examples/s, "
            f"{self._waited / elapsed:.1%} waiting for data",
            refresh=False,
        )
        self._bar.update()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

"""Putting Ctrl-C and SIGTERM off until the run is saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils


@contextmanager
def deferred_signals() -> Iterator[Callable[[], int]]:
    """Yields a function that gives the signal that any process has had, or 0.

    Every process must call it at the same steps. A second signal acts at once.
    """
    received = [0]
    on_main = threading.current_thread() is threading.main_thread()  # others get no signals
    before = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM) if on_main}

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def note(number: int, frame: Any) -> None:
        received[0] = number
        restore()

    def anywhere() -> int:
        if jax.process_count() == 1:
            return received[0]
        with jax.set_mesh(None):
            return int(multihost_utils.process_allgather(np.int32(received[0])).max())

    for number, handler in before.items():
        if handler != signal.SIG_IGN:
            signal.signal(number, note)
    try:
        yield anywhere
    finally:
        restore()


def exit_for(number: int) -> BaseException:
    """What the signal would have ended the program with."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)

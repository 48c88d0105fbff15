"""Putting Ctrl-C and SIGTERM off until the run is saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from flax_xla_ops.training._trainer.hosts import from_each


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
        return max(map(int, from_each(str(received[0]))))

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

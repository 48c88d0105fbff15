"""Deferring Ctrl-C and SIGTERM until the run has saved a checkpoint."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from flax_xla_ops.training._trainer.multihost import all_gather_strings

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def defer_signals() -> Iterator[Callable[[], int]]:
    """Records the first SIGINT or SIGTERM instead of acting on it. A second acts at once.

    A signal that the process ignores stays ignored.

    Yields:
        A function that returns the signal that any process has received, or 0. Every process
        must call it at the same steps.
    """
    received = 0
    # Only the main thread can set handlers.
    is_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {signum: signal.getsignal(signum) for signum in _SIGNALS if is_main_thread}

    def restore_handlers() -> None:
        for signum, handler in handlers.items():
            signal.signal(signum, signal.SIG_DFL if handler is None else handler)

    def record_signal(signum: int, frame: FrameType | None) -> None:
        nonlocal received
        received = signum
        restore_handlers()

    def poll_signal() -> int:
        return max(map(int, all_gather_strings(str(received))))

    for signum, handler in handlers.items():
        if handler != signal.SIG_IGN:
            signal.signal(signum, record_signal)
    try:
        yield poll_signal
    finally:
        restore_handlers()


def exception_for_signal(signum: int) -> BaseException:
    """Returns the exception that ends the program as the signal would have."""
    return KeyboardInterrupt() if signum == signal.SIGINT else SystemExit(128 + signum)

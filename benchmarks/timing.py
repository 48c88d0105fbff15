"""Times contenders in turns. Peer processes import this too, so it must not import JAX."""

import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

Turn = Callable[[float], list[float]]
"""Calls a contender for this many seconds, at least once, and returns each call's time."""

_MIN_ROUNDS = 3
_TURNS = 12
"""Turns in all. In each, every call but the first finds the caches warm, as in a training loop."""

_POLL_SECONDS = 0.02  # longer than a scheduler tick, which is when other threads' time is counted
_MAX_POLLS = 100


def time_calls(run: Callable[[], Any], seconds: float) -> list[float]:
    """Takes a ``Turn``, and returns only once this process has left the cores free."""
    times: list[float] = []
    first = start = time.perf_counter()
    while not times or start - first < seconds:
        run()
        times.append((now := time.perf_counter()) - start)
        start = now
    _wait_until_idle()
    return times


def take_turns(turns: Sequence[Turn], seconds: float) -> list[float]:
    """Returns each contender's median time, as they take turns over ``seconds``."""
    for warm_up in [*turns] * 2:
        warm_up(0)
    samples: list[list[float]] = [[] for _ in turns]
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < _MIN_ROUNDS or time.perf_counter() < deadline:
        # Whichever follows another finds cold caches, so the order varies.
        for turn, times in list(zip(turns, samples, strict=True))[:: -1 if rounds % 2 else 1]:
            times += turn(seconds / _TURNS)
        rounds += 1
    return list(map(statistics.median, samples))


def measure_medians(runs: Sequence[Callable[[], Any]], seconds: float) -> list[float]:
    """Returns the median time of each of this process's ``runs``, as they take turns."""
    return take_turns([partial(time_calls, run) for run in runs], seconds)


def _wait_until_idle() -> None:
    """Thread pools spin for a while after their work. Forbidding that would slow their calls."""
    for _ in range(_MAX_POLLS):
        used = time.process_time()
        time.sleep(_POLL_SECONDS)
        if time.process_time() - used < _POLL_SECONDS / 20:
            return
    warnings.warn("Idle threads keep spinning, which slows the other contenders.", stacklevel=1)

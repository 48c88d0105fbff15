"""Times our version of something beside stock's and PyTorch's."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import jax

Workload = Callable[[ModuleType], tuple[Callable[..., Any], tuple[Any, ...]]]
"""Given a library of layers, returns a function and its arguments."""

_MIN_ROUNDS = 3
_TURNS = 12
"""Turns in all. In each, every call but the first finds the caches warm, as in a training loop."""


@dataclass(frozen=True)
class Setting:
    """What the command line chose for every case."""

    seed: int
    dtype: str
    batch: int | None


@dataclass(frozen=True)
class Case:
    """``pytorch`` takes ``benchmarks.pytorch`` and a compiler, and returns what to time."""

    name: str
    workload: Workload
    pytorch: Callable[[ModuleType, Any], Callable[[], Any]] | None = None


@dataclass(frozen=True)
class Contender:
    run: Callable[[], Any]
    compile_seconds: float = 0.0
    temporary_bytes: int = 0


def compile_workload(workload: Workload, library: ModuleType, *, eager: bool) -> Contender:
    """Compiles the workload. If its function ``carries`` some arguments, they are donated."""
    function, arguments = workload(library)
    jax.block_until_ready(arguments)
    carried, state = getattr(function, "carries", 0), list(arguments)
    seconds, temporaries = 0.0, 0
    if not eager:
        jax.clear_caches()
        start = time.perf_counter()
        function = jax.jit(function, donate_argnums=range(carried)).lower(*arguments).compile()
        seconds = time.perf_counter() - start
        temporaries = function.memory_analysis().temp_size_in_bytes

    def run() -> None:
        results = jax.block_until_ready(function(*state))
        if carried:
            state[:carried] = results

    return Contender(run, seconds, temporaries)


def measure_medians(runs: Sequence[Callable[[], Any]], seconds: float) -> list[float]:
    """Returns each run's median time, as they take turns over ``seconds``."""
    for run in [*runs] * 2:
        run()
    samples: list[list[float]] = [[] for _ in runs]
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < _MIN_ROUNDS or time.perf_counter() < deadline:
        # Whichever follows another finds cold caches and its spinning threads, so the order varies.
        for run, times in list(zip(runs, samples, strict=True))[:: -1 if rounds % 2 else 1]:
            turn = start = time.perf_counter()
            while start - turn < seconds / _TURNS:
                run()
                times.append((now := time.perf_counter()) - start)
                start = now
        rounds += 1
    return list(map(statistics.median, samples))

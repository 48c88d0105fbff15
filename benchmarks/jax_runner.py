"""Prepares a workload to be timed in this process, on stock's layers or ours."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

import jax

from benchmarks.cases import Workload


@dataclass(frozen=True)
class Compiled:
    run: Callable[[], None]
    first_call_seconds: float
    """To trace, lower, compile and run once."""
    temporary_bytes: int


def compile_workload(workload: Workload, library: ModuleType, *, eager: bool) -> Compiled:
    """Compiles the workload. If its function ``carries`` some arguments, they are donated."""
    function, arguments = workload(library)
    jax.block_until_ready(arguments)
    carried, state = getattr(function, "carries", 0), list(arguments)

    def run() -> None:
        results = jax.block_until_ready(function(*state))
        if carried:
            state[:carried] = results

    jax.clear_caches()
    start = time.perf_counter()
    if not eager:
        function = jax.jit(function, donate_argnums=range(carried)).lower(*arguments).compile()
    run()
    seconds = time.perf_counter() - start
    return Compiled(run, seconds, 0 if eager else function.memory_analysis().temp_size_in_bytes)

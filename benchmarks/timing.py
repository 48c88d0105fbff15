"""Times our version of a function beside stock's."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import flax.nnx
import jax

import flax_xla_ops.nnx

Workload = Callable[[ModuleType], tuple[Callable[..., Any], tuple[Any, ...]]]
"""Given a library of layers, returns a function and its arguments."""

_LEAST_ROUNDS = 3


@dataclass(frozen=True)
class Measurement:
    seconds: float
    compile_seconds: float
    temporary_bytes: int


def compare(workload: Workload, seconds: float) -> tuple[Measurement, Measurement]:
    """Returns stock's and our median time, from alternating calls over ``seconds``."""
    contenders = []
    for library in flax.nnx, flax_xla_ops.nnx:
        function, arguments = workload(library)
        jax.block_until_ready(arguments)
        jax.clear_caches()
        start = time.perf_counter()
        compiled = jax.jit(function).lower(*arguments).compile()
        contenders.append((compiled, arguments, time.perf_counter() - start))
        jax.block_until_ready(compiled(*arguments))

    samples: list[list[float]] = [[], []]
    deadline = time.perf_counter() + seconds
    while len(samples[0]) < _LEAST_ROUNDS or time.perf_counter() < deadline:
        for (compiled, arguments, _), times in zip(contenders, samples, strict=True):
            start = time.perf_counter()
            jax.block_until_ready(compiled(*arguments))
            times.append(time.perf_counter() - start)
    stock, ours = (
        Measurement(statistics.median(times), took, compiled.memory_analysis().temp_size_in_bytes)
        for (compiled, _, took), times in zip(contenders, samples, strict=True)
    )
    return stock, ours

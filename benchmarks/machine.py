"""What this machine can do at best."""

import os
import platform
from dataclasses import dataclass
from functools import partial
from typing import Any

import flax
import jax
import jax.numpy as jnp

from benchmarks.timing import measure_medians
from benchmarks.work import Work

_SIDE, _FLOATS = 1536, 1 << 25


@dataclass(frozen=True)
class Machine:
    operations_per_second: dict[str, float]
    """In matmuls of each dtype."""
    bytes_per_second: float

    @classmethod
    def measure(cls) -> "Machine":
        rates = {dtype: _measure_matmul(dtype) for dtype in ("float32", "bfloat16", "int8")}
        return cls(rates, _measure_memory())

    def compute_least_seconds(self, work: Work, dtype: str) -> float:
        # Where a narrow dtype is slow, its products can be computed in float32.
        peak = max(self.operations_per_second[each] for each in (dtype, "float32"))
        return max(work.operations / peak, work.bytes / self.bytes_per_second)

    def __str__(self) -> str:
        rates = (f"{dtype} {rate / 1e9:.0f}" for dtype, rate in self.operations_per_second.items())
        return (
            f"JAX {jax.__version__}, Flax {flax.__version__}, {jax.device_count()} x "
            f"{jax.default_backend()} on {os.cpu_count()} {platform.machine()} cores.\n"
            f"Matmuls, in 10^9 operations a second: {', '.join(rates)}. "
            f"Memory: {self.bytes_per_second / 1e9:.0f} GB/s."
        )


def _measure_matmul(dtype: str) -> float:
    x = jnp.ones((_SIDE, _SIDE), dtype)
    wide = "int32" if dtype == "int8" else "float32"
    product = jax.jit(partial(jnp.dot, preferred_element_type=wide))
    return 2 * _SIDE**3 / measure_medians([lambda: product(x, x).block_until_ready()], 0.3)[0]


def _measure_memory() -> float:
    """Read and written in place, so that no page faults count."""
    held: list[Any] = [jnp.ones(_FLOATS)]
    negate = jax.jit(jnp.negative, donate_argnums=0)
    return (
        8
        * _FLOATS
        / measure_medians([lambda: held.append(negate(held.pop()).block_until_ready())], 0.3)[0]
    )

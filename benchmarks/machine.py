"""What this machine can do at best."""

import os
import platform
from functools import partial
from typing import Any

import flax
import jax
import jax.numpy as jnp

from benchmarks.timing import measure_medians

_SIDE, _FLOATS = 1536, 1 << 25


def describe() -> str:
    rates = ", ".join(
        f"{dtype} {_measure_matmul(dtype):.0f}" for dtype in ("float32", "bfloat16", "int8")
    )
    return (
        f"JAX {jax.__version__}, Flax {flax.__version__}, {jax.device_count()} x "
        f"{jax.default_backend()} on {os.cpu_count()} {platform.machine()} cores.\n"
        f"Matmuls, in 10^9 operations a second: {rates}. Memory: {_measure_memory():.0f} GB/s."
    )


def _measure_matmul(dtype: str) -> float:
    x = jnp.ones((_SIDE, _SIDE), dtype)
    wide = "int32" if dtype == "int8" else "float32"
    product = jax.jit(partial(jnp.dot, preferred_element_type=wide))
    return 2e-9 * _SIDE**3 / measure_medians([lambda: product(x, x).block_until_ready()], 0.3)[0]


def _measure_memory() -> float:
    """Read and written in place, so that no page faults count."""
    held: list[Any] = [jnp.ones(_FLOATS)]
    negate = jax.jit(jnp.negative, donate_argnums=0)
    return (
        8e-9
        * _FLOATS
        / measure_medians([lambda: held.append(negate(held.pop()).block_until_ready())], 0.3)[0]
    )

"""The CPUs that kernels are generated for, and the settings that choose among them."""

import os
import platform
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import jax
from llvmlite import binding as llvm

CACHE_LINE = 64
"""In bytes."""


@dataclass(frozen=True)
class Target:
    """Everything besides a kernel's own arguments that decides its machine code.

    Attributes:
        triple: LLVM's name for the architecture and operating system.
        cpu: LLVM's name for the processor.
        features: The instruction sets that LLVM may use.
        vector_bytes: The width of a vector register.
        registers: The number of vector registers.
        cores: The most threads that a kernel may use.
        checked: Whether every load and store is checked against its buffer, for tests.
    """

    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    cores: int
    checked: bool = False


@cache
def _detect_host() -> Target | None:
    if os.name != "posix":  # the runtime yields with sched_yield
        return None
    llvm.initialize_native_target()
    features = llvm.get_host_cpu_features()
    if features.get("avx512f") and features.get("avx512bw"):
        vector_bytes, registers = 64, 32
    elif all(map(features.get, ("avx2", "fma", "f16c"))):
        vector_bytes, registers = 32, 16
    elif platform.machine().lower() in ("aarch64", "arm64"):
        vector_bytes, registers = 16, 32
    else:
        return None
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    names = llvm.get_process_triple(), llvm.get_host_cpu_name(), features.flatten()
    return Target(*names, vector_bytes, registers, cores or 1)


# It is part of jit's cache key, so a function is lowered again for other settings.
_overrides = jax.make_user_context(())


def get_target() -> Target | None:
    """Returns this machine's target, or ``None`` if it has no vector unit that kernels support."""
    host = _detect_host()
    return host and replace(host, **dict(_overrides.value))


def override_target(**fields: Any) -> AbstractContextManager[None]:
    """Replaces fields of the target, so that tests can generate another machine's kernels."""
    return _overrides(tuple((dict(_overrides.value) | fields).items()))

"""Coordinating a run's processes, so that they all start or all raise."""

from collections.abc import Callable

import jax
import numpy as np
from jax.experimental import multihost_utils

_MAX_STRING_BYTES = 2048


def run_on_process_zero(action: Callable[[], object]) -> None:
    """Runs ``action`` in process 0 while the others wait. If it raises, they all do."""
    try:
        if jax.process_index() == 0:
            action()
    except (OSError, ValueError) as error:
        all_gather_strings(str(error))
        raise
    if message := all_gather_strings("")[0]:
        raise ValueError(message)


def check_processes_agree(fingerprint: str) -> None:
    """Raises if the processes would deadlock, as they do when their programs differ."""
    if jax.process_count() == 1:
        return
    has_cache = jax.config.jax_enable_compilation_cache and jax.config.jax_compilation_cache_dir
    if has_cache and jax.default_backend() == "cpu":
        raise ValueError(
            "JAX's compilation cache is on, and on the CPU a run of several processes hangs once "
            "one of them finds its step there. Set JAX_ENABLE_COMPILATION_CACHE=false."
        )
    fingerprints = all_gather_strings(fingerprint)
    if differing := [index for index, x in enumerate(fingerprints) if x != fingerprints[0]]:
        raise ValueError(
            f"Process {differing[0]} has other options, data or a model than process 0. "
            "Start every process with the same."
        )


def all_gather_strings(text: str) -> list[str]:
    """Returns every process's ``text``, truncated if it is long. Every process must call it."""
    if jax.process_count() == 1:
        return [text]
    padded = text.encode(errors="replace")[:_MAX_STRING_BYTES].ljust(_MAX_STRING_BYTES)
    with jax.set_mesh(None):
        rows = multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))
    return [row.tobytes().decode(errors="ignore").rstrip() for row in rows]

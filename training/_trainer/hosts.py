"""Making the processes of a run begin together, or refuse together."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

_LONGEST_MESSAGE = 2048


def on_first(action: Callable[[], Any]) -> None:
    """Runs ``action`` in process 0 while the others wait. If it raises, they all do."""
    try:
        if jax.process_index() == 0:
            action()
    except (OSError, ValueError) as error:
        from_each(str(error))
        raise
    if refusal := from_each("")[0]:
        raise ValueError(refusal)


def check_alike(fingerprint: str) -> None:
    """Processes whose programs differ would wait for each other for ever."""
    if jax.process_count() == 1:
        return
    settings = jax.config.values
    cached = settings["jax_enable_compilation_cache"] and settings["jax_compilation_cache_dir"]
    if cached and jax.default_backend() == "cpu":
        raise ValueError(
            "JAX's compilation cache is on, and on the CPU a run of several processes hangs once "
            "one of them finds its step there. Set JAX_ENABLE_COMPILATION_CACHE=false."
        )
    first, *_ = found = from_each(fingerprint)
    if others := [index for index, own in enumerate(found) if own != first]:
        raise ValueError(
            f"Process {others[0]} has other options, data or a model than process 0. "
            "Start every process with the same."
        )


def from_each(text: str) -> list[str]:
    """Every process's ``text``. All must call it."""
    if jax.process_count() == 1:
        return [text]
    padded = text.encode(errors="replace")[:_LONGEST_MESSAGE].ljust(_LONGEST_MESSAGE)
    with jax.set_mesh(None):
        rows = multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))
    return [row.tobytes().decode(errors="ignore").rstrip() for row in rows]

"""Tunes the C library's memory allocator for repeated steps on the CPU."""

import ctypes
import os
import platform

# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8

_DEFAULT_LIMIT = 2**31 - 1  # the most that mallopt takes
_OPT_OUT = "FLAX_XLA_OPS_KEEP_FREED_MEMORY"


def keep_freed_memory() -> bool:
    """Lets glibc's ``malloc`` keep any amount of freed memory for reuse.

    Left alone, glibc returns each large buffer to the system, so every step pays a page
    fault for every 4 KB of its temporaries. Importing this library makes it keep up to 2 GiB.
    After this call the process keeps its peak memory, which speeds up steps that need more.

    Returns:
        Whether the settings took effect. Where the C library is not glibc, it does nothing
        and returns ``False``.

    Examples:
        Call it first thing in a script. On Linux with glibc:

        >>> keep_freed_memory()  # doctest: +SKIP
        True
    """
    return _keep_up_to(-1)


def apply_default_settings() -> None:
    """Keeps a bounded amount of freed memory, unless the user opts out or has tuned ``malloc``."""
    is_tuned = "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", "") or any(
        f"MALLOC_{name}_" in os.environ for name in ("TRIM_THRESHOLD", "MMAP_THRESHOLD", "MMAP_MAX")
    )
    if os.environ.get(_OPT_OUT) != "0" and not is_tuned:
        _keep_up_to(_DEFAULT_LIMIT)


def _keep_up_to(limit: int) -> bool:
    if platform.libc_ver()[0] != "glibc":
        return False
    mallopt = ctypes.CDLL(None).mallopt
    settings = {
        _M_ARENA_MAX: 1,  # other arenas cannot grow past 64 MB, and mmap larger buffers anyway
        _M_MMAP_MAX: 0,  # take large buffers from the heap
        _M_TRIM_THRESHOLD: limit,  # shrink the heap once this much at its top is free
    }
    return all(mallopt(*setting) for setting in settings.items())

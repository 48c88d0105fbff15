"""Tunes the C library's memory allocator for repeated steps on the CPU."""

import ctypes
import platform

# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def keep_freed_memory() -> bool:
    """Makes glibc's ``malloc`` reuse large buffers, which speeds up steps on the CPU.

    By default glibc returns each large buffer to the system, so every step pays a page
    fault for every 4 KB of its temporaries. After this call the process keeps its peak
    memory instead. It affects the whole process; call it before JAX first computes.

    Returns:
        Whether the settings took effect. Where the C library is not glibc, it does nothing
        and returns ``False``.

    Examples:
        Call it first thing in a script. On Linux with glibc:

        >>> keep_freed_memory()  # doctest: +SKIP
        True
    """
    if platform.libc_ver()[0] != "glibc":
        return False
    mallopt = ctypes.CDLL(None).mallopt
    settings = {
        _M_ARENA_MAX: 1,  # other arenas cannot grow past 64 MB, and mmap larger buffers anyway
        _M_MMAP_MAX: 0,  # take large buffers from the heap
        _M_TRIM_THRESHOLD: -1,  # never shrink the heap
    }
    return all(mallopt(*setting) for setting in settings.items())

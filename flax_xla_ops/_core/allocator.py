"""``keep_freed_memory``."""

import ctypes
import platform

# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def keep_freed_memory() -> bool:
    """Tells glibc's ``malloc`` to reuse large buffers, which speeds up steps on the CPU.

    By default glibc returns each large buffer to the system, so every step pays a page
    fault for every 4 KB of its temporaries. After this call the process keeps its peak
    memory instead. It affects the whole process; call it before JAX first computes.

    Returns:
        False, having done nothing, where the C library is not glibc.
    """
    if platform.libc_ver()[0] != "glibc":
        return False
    mallopt = ctypes.CDLL(None).mallopt
    # Arenas other than the first cannot grow past 64 MB, and map larger buffers anyway.
    settings = {_M_ARENA_MAX: 1, _M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1}
    return all(mallopt(*setting) for setting in settings.items())

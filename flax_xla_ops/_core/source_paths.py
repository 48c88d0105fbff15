"""Tells users' code from library code, so that reports can name the user's line."""

import os
import sys

_LIBRARIES = ("flax_xla_ops", "flax", "jax", "keras", "optax")


def find_library_paths() -> tuple[str, ...]:
    """Returns the directories that a report skips when it looks for the user's source line."""
    packages = (sys.modules.get(name) for name in _LIBRARIES)
    return tuple(os.path.join(path, "") for p in packages for path in getattr(p, "__path__", ()))

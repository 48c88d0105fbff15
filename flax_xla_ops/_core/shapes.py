"""Integer arithmetic on sizes and indices."""

from collections.abc import Sequence
from typing import TypeAlias

import jax
import numpy as np
from jax import lax

Index: TypeAlias = int | jax.Array
"""A Python integer where it is known while tracing, and otherwise an integer array."""


def is_static(*sizes: object) -> bool:
    """Returns whether all sizes are integers, and none a symbolic dimension of ``jax.export``."""
    return all(isinstance(size, int | np.integer) for size in sizes)


def ceil_div(numerator: int, denominator: int) -> int:
    """Divides, rounding up."""
    return -(-numerator // denominator)


def round_up(size: int, multiple: int) -> int:
    """Returns the least multiple of ``multiple`` that is at least ``size``."""
    return ceil_div(size, multiple) * multiple


def largest_divisor(size: int, limit: int) -> int:
    """Returns the largest divisor of ``size`` that is at most ``limit``, or 1 if there is none."""
    return max(n for n in range(1, max(1, min(size, limit)) + 1) if size % n == 0)


def unravel_index(index: Index, sizes: Sequence[int]) -> list[Index]:
    """Converts a flat, row-major index to coordinates in an array of shape ``sizes``.

    Unlike ``jnp.unravel_index``, it returns Python integers for the coordinates that are static.
    """
    coordinates: list[Index] = []
    for size in reversed(sizes):
        if size == 1:
            coordinates.insert(0, 0)
        elif isinstance(index, int):
            index, remainder = divmod(index, size)
            coordinates.insert(0, remainder)
        else:
            coordinates.insert(0, lax.rem(index, lax.full_like(index, size)))
            index = lax.div(index, lax.full_like(index, size))
    return coordinates

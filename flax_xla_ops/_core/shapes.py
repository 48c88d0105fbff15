"""Integer arithmetic on sizes, which may be ``jax.export``'s symbolic dimensions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax


def unravel_index(index: Any, sizes: Sequence[int]) -> list[Any]:
    """The place of ``index``, counted in row-major order. What is known stays a Python integer."""
    place: list[Any] = []
    for size in reversed(sizes):
        if size == 1:
            place.insert(0, 0)
        elif isinstance(index, int):
            index, at = divmod(index, size)
            place.insert(0, at)
        else:
            place.insert(0, lax.rem(index, lax.full_like(index, size)))
            index = lax.div(index, lax.full_like(index, size))
    return place


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def largest_divisor(size: int, most: int) -> int:
    """Of ``size``, up to ``most``. It is at least 1."""
    return max(n for n in range(1, max(1, min(size, most)) + 1) if size % n == 0)


def is_static(*sizes: object) -> bool:
    """False if any size is one of ``jax.export``'s symbolic dimensions."""
    return all(isinstance(size, int | np.integer) for size in sizes)

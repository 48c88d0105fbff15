"""Counter-based random numbers and shuffles, which need no state.

They are plain integer arithmetic, which gives the same run on every machine and NumPy version.
"""

import math

import numpy as np

_FEISTEL_ROUNDS = 6


def random_bits(*counters: int | np.ndarray) -> np.ndarray:
    """Returns 64 bits for each element of the broadcast counters, mixed as in SplitMix64."""
    bits = np.zeros(1, np.uint64)
    for counter in counters:
        bits = (bits ^ np.asarray(counter, np.uint64)) + 0x9E3779B97F4A7C15
        bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
        bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
        bits ^= bits >> 31
    return bits


def random_below(limit: int, *counters: int | np.ndarray) -> np.ndarray:
    """Returns an integer in ``range(limit)`` for each element of the broadcast counters."""
    return (random_bits(*counters) % limit).astype(np.int64)


def shuffled_indices(positions: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Returns the items at ``positions`` in an endless series of shuffles of ``range(count)``.

    Each shuffle is a Feistel cipher on the smallest square that holds ``count`` cells. An item
    that lands in a spare cell is enciphered again (cycle walking), which keeps the map one to one.
    """
    epochs, items = np.divmod(positions, count)
    keys = random_bits(seed, epochs)
    side = math.isqrt(count - 1) + 1
    pending = np.arange(len(items))
    while pending.size:
        row, column = np.divmod(items[pending], side)
        for round_index in range(_FEISTEL_ROUNDS):
            offset = random_below(side, keys[pending], column + round_index * side)
            row, column = column, (row + offset) % side
        items[pending] = row * side + column
        pending = pending[items[pending] >= count]
    return items

"""Where to put checkpoints: the binomial schedule of Griewank and Walther (2000).

With ``s`` checkpoints, and no step run more than ``r`` extra times, ``comb(s + r, s)``
steps can be reversed. No other schedule recomputes less.
"""

import itertools
import math
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np

_MOST_STEPS = 2**31 - 1


def next_stride(steps: jax.Array, free: jax.Array, checkpoints: int) -> jax.Array:
    """How far to advance from the last checkpoint before the next one.

    Args:
        steps: How many steps after the last checkpoint are still to be reversed. At least 2.
        free: How many checkpoints are left for them, counting the last.
        checkpoints: How many there are in all.
    """
    reach = jnp.asarray(_reach(checkpoints))
    repeats = (reach[free] < steps).sum(dtype="int32")
    at_least = jnp.where(repeats < 2, 1, reach[free, repeats - 2])
    return jnp.maximum(at_least, steps - reach[free - 1, repeats])


@cache
def _reach(checkpoints: int) -> np.ndarray:
    """``[s, r]``: how many steps can be reversed."""
    repeats = next(r for r in itertools.count() if math.comb(checkpoints + r, r) >= _MOST_STEPS)
    table = [
        [min(math.comb(s + r, r), _MOST_STEPS) for r in range(repeats + 1)]
        for s in range(checkpoints + 1)
    ]
    return np.array(table, np.int32)

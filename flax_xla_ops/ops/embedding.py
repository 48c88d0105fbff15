"""``embed``."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from flax_xla_ops._core.dtypes import read_summing_wide
from flax_xla_ops._core.mesh import left_to_xla


@jax.jit
def embed(table: ArrayLike, ids: ArrayLike) -> jax.Array:
    """``table[ids]``, with its gradient summed in float32 or wider.

    As in Flax, negative ids count from the end, and a row that does not exist is NaN.

    Args:
        table: ``[rows, *features]``.
        ids: Integers, of any shape.

    Example:
        >>> table, ids = jnp.zeros((2, 1), jnp.bfloat16), jnp.zeros(1000, int)
        >>> print(jax.grad(lambda table: ops.embed(table, ids).sum())(table).ravel())
        [1000 0]
    """
    table, ids = jnp.asarray(table), jnp.asarray(ids)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"ids has dtype {ids.dtype}. Pass integers.")
    if table.ndim == 0:
        raise ValueError("table is a scalar. Pass an array of shape [rows, *features].")
    by_ids, by_table = (tuple(jax.typeof(x).sharding.spec) for x in (ids, table))
    features = [None if entry in by_ids else entry for entry in by_table[1:]]
    read = partial(read_summing_wide, partial(jnp.take, axis=0))
    return left_to_xla(read, (table, ids), jax.P(*by_ids, *features))

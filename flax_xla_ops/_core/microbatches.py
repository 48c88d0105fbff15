"""Cutting a batch into parts of every n-th row, so that each is spread over the same devices."""

import jax
from jax import lax

from flax_xla_ops._core.specs import count_shards


def split_microbatches(x: jax.Array, parts: int) -> jax.Array:
    """``[parts, rows in each, ...]``."""
    first, *rest = (kind := jax.typeof(x).sharding).spec
    shape, placed = (x.shape[0] // parts, parts, *x.shape[1:]), None
    if kind.mesh.explicit_axes:
        even = shape[0] % count_shards(kind.mesh, first) == 0
        placed = kind.update(spec=jax.P(first if even else None, None, *rest))
    return x.reshape(shape, out_sharding=placed).swapaxes(0, 1)


def merge_microbatches(parts: jax.Array) -> jax.Array:
    """Undoes ``split_microbatches``."""
    return lax.collapse(parts.swapaxes(0, 1), 0, 2)

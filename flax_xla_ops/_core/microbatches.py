"""Splits a batch into microbatches, each sharded over the same devices as the batch."""

import jax
from jax import lax

from flax_xla_ops._core.specs import count_shards


def split_microbatches(x: jax.Array, count: int) -> jax.Array:
    """Splits ``[batch, ...]`` into ``[count, batch // count, ...]``.

    Microbatch ``i`` is ``x[i::count]``. Contiguous rows would sit on only a few of the devices.
    Explicit axes that do not divide a microbatch leave its rows replicated.
    """
    sharding = jax.typeof(x).sharding
    batch_entry, *other_entries = sharding.spec
    shape, out_sharding = (x.shape[0] // count, count, *x.shape[1:]), None
    if sharding.mesh.explicit_axes:
        divides = shape[0] % count_shards(sharding.mesh, batch_entry) == 0
        spec = jax.P(batch_entry if divides else None, None, *other_entries)
        out_sharding = sharding.update(spec=spec)
    return x.reshape(shape, out_sharding=out_sharding).swapaxes(0, 1)


def merge_microbatches(microbatches: jax.Array) -> jax.Array:
    """Undoes ``split_microbatches``."""
    return lax.collapse(microbatches.swapaxes(0, 1), 0, 2)

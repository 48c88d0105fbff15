"""The embedding layer."""

import jax
from flax import nnx

from flax_xla_ops._core.types import OutSharding
from flax_xla_ops._layers.linear import lookup
from flax_xla_ops.spmd._shards.per_shard import takes_shards


class Embed(nnx.Embed):
    """Looks up embeddings, using ``ops.embed``.

    It has the arguments of ``flax.nnx.Embed``. The table's gradient is summed in at least float32.

    Attributes:
        embedding: The ``[num_embeddings, features]`` table.
        dtype: The output's dtype. Only the rows that are looked up are cast to it.

    Examples:
        >>> embed = nnx.Embed(10, 4, rngs=nnx.Rngs(0))
        >>> embed(jnp.array([[1, 2, 3]])).shape
        (1, 3, 4)
    """

    attend = takes_shards(nnx.Embed.attend)

    @takes_shards
    def __call__(self, inputs: jax.Array, out_sharding: OutSharding = None) -> jax.Array:
        """Returns the ``[*inputs.shape, features]`` embeddings of integer ``inputs``."""
        rows = lookup(self.embedding[...], inputs)
        (rows,) = self.promote_dtype((rows,), dtype=self.dtype, inexact=False)
        return rows if out_sharding is None else jax.reshard(rows, out_sharding)

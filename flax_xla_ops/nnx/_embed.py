"""``Embed``."""

from typing import Any

import jax
from flax import nnx

from flax_xla_ops._layers.linear import lookup
from flax_xla_ops.spmd._shards.per_shard import takes_shards


class Embed(nnx.Embed):
    """``flax.nnx.Embed`` on ``ops.embed``: the table's gradient is summed in float32 or wider.

    Only the rows that are looked up are converted to ``dtype``.
    """

    attend = takes_shards(nnx.Embed.attend)

    @takes_shards
    def __call__(self, inputs: Any, out_sharding: Any = None) -> Any:
        """The rows for integer ``inputs``."""
        rows = lookup(self.embedding[...], inputs)
        (rows,) = self.promote_dtype((rows,), dtype=self.dtype, inexact=False)
        return rows if out_sharding is None else jax.reshard(rows, out_sharding)

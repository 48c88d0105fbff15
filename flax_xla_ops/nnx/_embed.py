"""``Embed``."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from flax_xla_ops import ops
from flax_xla_ops.spmd.mapping import takes_shards


class Embed(nnx.Embed):
    """``flax.nnx.Embed`` on ``ops.embed``: the table's gradient is summed in float32 or wider.

    Only the rows that are looked up are converted to ``dtype``.
    """

    attend = takes_shards(nnx.Embed.attend)

    @takes_shards
    def __call__(self, inputs: Any, out_sharding: Any = None) -> Any:
        """The rows for integer ``inputs``."""
        if not jnp.issubdtype(inputs.dtype, jnp.integer):
            raise ValueError(f"inputs has dtype {inputs.dtype}. Pass integers.")
        ids = jnp.zeros_like(inputs) if self.num_embeddings == 1 else inputs  # as in Flax
        rows = ops.embed(self.embedding[...], ids)
        (rows,) = self.promote_dtype((rows,), dtype=self.dtype, inexact=False)
        return rows if out_sharding is None else jax.reshard(rows, out_sharding)

"""``Dropout``."""

from typing import Any

import jax
from flax import nnx

from flax_xla_ops._layers.random_keys import find_mask_axes, fold_in_axes, fold_in_only_axes
from flax_xla_ops.spmd._shards.per_shard import takes_shards


class Dropout(nnx.Dropout):
    """``flax.nnx.Dropout``, with the same arguments and, on whole arrays, the same masks.

    In per-shard code, masks differ along exactly the mesh axes that the input varies over. An axis
    that splits one of ``broadcast_dims`` shares its mask.
    """

    @takes_shards
    def __call__(self, inputs: Any, *, deterministic: bool | None = None, rngs: Any = None) -> Any:
        """Zeroes a random share of ``inputs``, and scales the rest up."""
        source = self.rngs if rngs is None else rngs
        idle = self.deterministic if deterministic is None else deterministic
        drawing = idle is not None and not idle and self.rate not in (0.0, 1.0)
        if drawing and jax.sharding.get_abstract_mesh().manual_axes:
            axes = find_mask_axes(inputs, self.broadcast_dims)
            if isinstance(source, nnx.Rngs):
                source = source[self.rng_collection]
            if isinstance(source, nnx.RngStream):
                rngs = fold_in_only_axes(source(), axes)
            elif isinstance(source, jax.Array):
                rngs = fold_in_axes(source, axes)
        return super().__call__(inputs, deterministic=deterministic, rngs=rngs)

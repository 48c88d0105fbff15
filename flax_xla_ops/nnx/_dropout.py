"""Dropout whose masks differ from shard to shard."""

import jax
from flax import nnx

from flax_xla_ops._layers.random_keys import find_mask_axes, fold_in_axes, fold_in_only_axes
from flax_xla_ops.spmd._shards.per_shard import takes_shards


class Dropout(nnx.Dropout):
    """Applies dropout, with an independent mask for each shard.

    It has the arguments of ``flax.nnx.Dropout`` and, on full arrays, the same masks. In per-shard
    code, the mask varies over exactly the mesh axes that the input varies over.

    Attributes:
        rate: The probability of dropping an element.
        broadcast_dims: The dimensions that share a mask, even if they are split over devices.

    Examples:
        >>> dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
        >>> print(jnp.unique(dropout(jnp.ones(100))))
        [0. 2.]
    """

    @takes_shards
    def __call__(
        self,
        inputs: jax.Array,
        *,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | jax.Array | None = None,
    ) -> jax.Array:
        """Returns ``inputs`` with random elements zeroed, and the rest divided by ``1 - rate``."""
        source = self.rngs if rngs is None else rngs
        is_deterministic = self.deterministic if deterministic is None else deterministic
        is_training = is_deterministic is not None and not is_deterministic  # stock rejects None
        needs_mask = is_training and self.rate not in (0.0, 1.0)
        if needs_mask and jax.sharding.get_abstract_mesh().manual_axes:
            axes = find_mask_axes(inputs, self.broadcast_dims)
            if isinstance(source, nnx.Rngs):
                source = source[self.rng_collection]
            if isinstance(source, nnx.RngStream):
                rngs = fold_in_only_axes(source(), axes)
            elif isinstance(source, jax.Array):
                rngs = fold_in_axes(source, axes)
        return super().__call__(inputs, deterministic=deterministic, rngs=rngs)

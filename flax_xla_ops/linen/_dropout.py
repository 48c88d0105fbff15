"""Dropout whose masks differ from shard to shard."""

import jax
from flax import linen

from flax_xla_ops._layers.random_keys import find_mask_axes, fold_in_axes, fold_in_only_axes
from flax_xla_ops.linen._lifting import takes_shards


class Dropout(linen.Dropout):
    """Applies dropout, with an independent mask for each shard.

    It has the arguments of ``flax.linen.Dropout`` and, on full arrays, the same masks. In per-shard
    code, the mask varies over exactly the mesh axes that the input varies over.

    Attributes:
        rate: The probability of dropping an element.
        broadcast_dims: The dimensions that share a mask, even if they are split over devices.

    Examples:
        >>> from flax_xla_ops import linen
        >>> dropout = linen.Dropout(0.5, deterministic=False)
        >>> print(jnp.unique(dropout.apply({}, jnp.ones(100), rng=jax.random.key(0))))
        [0. 2.]
    """

    @linen.nowrap
    @takes_shards
    def __call__(
        self, inputs: jax.Array, deterministic: bool | None = None, rng: jax.Array | None = None
    ) -> jax.Array:
        """Returns ``inputs`` with random elements zeroed, and the rest divided by ``1 - rate``."""
        is_deterministic = linen.merge_param("deterministic", self.deterministic, deterministic)
        manual_axes = jax.sharding.get_abstract_mesh().manual_axes
        if manual_axes and not is_deterministic and 0 < self.rate < 1:
            axes = find_mask_axes(inputs, self.broadcast_dims)
            if rng is None:
                rng = fold_in_only_axes(self.make_rng(self.rng_collection), axes)
            rng = fold_in_axes(rng, axes)
        return super().__call__(inputs, deterministic, rng)

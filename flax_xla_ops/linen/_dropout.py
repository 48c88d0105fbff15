"""``Dropout``."""

from typing import Any

import jax
from flax import linen

from flax_xla_ops._layers.random_keys import find_mask_axes, fold_in_axes, fold_in_only_axes
from flax_xla_ops.linen._lifting import takes_shards


class Dropout(linen.Dropout):
    """``flax.linen.Dropout``, with the same arguments and, on whole arrays, the same masks.

    In per-shard code, masks differ along exactly the mesh axes that the input varies over. An axis
    that splits one of ``broadcast_dims`` shares its mask.
    """

    @linen.nowrap
    @takes_shards
    def __call__(self, inputs: Any, deterministic: bool | None = None, rng: Any = None) -> Any:
        """Zeroes a random share of ``inputs``, and scales the rest up."""
        idle = linen.merge_param("deterministic", self.deterministic, deterministic)
        if jax.sharding.get_abstract_mesh().manual_axes and not idle and 0 < self.rate < 1:
            axes = find_mask_axes(inputs, self.broadcast_dims)
            if rng is None:
                rng = fold_in_only_axes(self.make_rng(self.rng_collection), axes)
            rng = fold_in_axes(rng, axes)
        return super().__call__(inputs, deterministic, rng)

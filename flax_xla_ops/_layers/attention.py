"""Input checks and dropout keys for the attention layers."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax

from flax_xla_ops._layers.cache.append import check_sequence_unsharded
from flax_xla_ops._layers.random_keys import find_mask_axes, fold_in_only_axes


def dropout_key(key: jax.Array | None, query: jax.Array, broadcast: bool) -> jax.Array | None:
    """A mask that the batch and the heads share is shared by their shards too."""
    return (
        None if key is None else fold_in_only_axes(key, () if broadcast else find_mask_axes(query))
    )


def check_inputs(
    inputs: Sequence[Any], options: Mapping[str, Any], decode: bool | None, lengths: Any
) -> None:
    if lengths is not None and not decode:
        raise ValueError("lengths is for decoding. Without decode, hide padding with mask.")
    for x in (*inputs, *(x for name, x in options.items() if name.startswith("inputs_"))):
        if isinstance(x, jax.Array):
            check_sequence_unsharded(x, x.ndim - 2)

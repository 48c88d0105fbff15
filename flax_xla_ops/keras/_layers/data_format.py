"""Supports Keras's two data formats, ``channels_last`` and ``channels_first``."""

from dataclasses import replace
from typing import Any

import jax
import keras

from flax_xla_ops._layers.halo_check import check_needs_no_halo
from flax_xla_ops.spmd._shards.context import get_shard_context, use_shard_context


def is_channels_first(layer: keras.Layer) -> bool:
    return getattr(layer, "data_format", None) == "channels_first"


def check_layer_needs_no_halo(
    layer: keras.Layer, x: jax.Array, y: jax.Array, *window: Any, transposed: bool = False
) -> None:
    """Calls ``check_needs_no_halo`` on an input and an output in the layer's data format."""
    context = get_shard_context()
    if context is None or not is_channels_first(layer):
        return check_needs_no_halo(x, y, *window, transposed=transposed)
    # The check expects channels last, so a trailing dimension of size 1 stands in for them.
    sharded_dims = tuple(replace(dim, rank=dim.rank + 1) for dim in context.sharded_dims)
    with use_shard_context(replace(context, sharded_dims=sharded_dims)):
        return check_needs_no_halo(x[..., None], y[..., None], *window, transposed=transposed)

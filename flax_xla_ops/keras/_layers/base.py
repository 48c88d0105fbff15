"""What our subclasses of Keras's layers share."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import jax
import keras

from flax_xla_ops import ops
from flax_xla_ops._core.dtypes import add_bias
from flax_xla_ops._layers.halo_check import check_needs_no_halo
from flax_xla_ops.spmd._shards.context import get_shard_context, use_shard_context

Class = TypeVar("Class", bound=type)

REPLACEMENTS: dict[type, type] = {}
"""Our class for each stock one."""


def serializable(cls: Class) -> Class:
    """Lets ``.keras`` files name the class."""
    keras.saving.register_keras_serializable("flax_xla_ops")(cls)
    return cls


def replaces_stock(cls: Class) -> Class:
    """Marks the replacement for the stock layer of the same name, which weight files rely on."""
    REPLACEMENTS[getattr(keras.layers, cls.__name__)] = cls
    return serializable(cls)


def array(weight: Any) -> Any:
    """A weight's present value, in the dtype that the layer computes in."""
    return None if weight is None else keras.ops.convert_to_tensor(weight)


def activated(activation: Callable[..., Any] | None, x: jax.Array) -> Any:
    if activation is keras.activations.gelu:
        return ops.gelu(x, approximate=False)
    return x if activation is None else activation(x)


def apply_bias_and_activation(layer: Any, y: jax.Array) -> Any:
    """``y`` with the layer's bias and activation."""
    if (bias := array(layer.bias)) is not None:
        if is_channels_first(layer):
            bias = bias.reshape(-1, *[1] * layer.rank)
        y = add_bias(y, bias)
    return activated(layer.activation, y)


def is_channels_first(layer: Any) -> bool:
    return getattr(layer, "data_format", None) == "channels_first"


def check_window(layer: Any, x: jax.Array, y: jax.Array, *window: Any, **options: bool) -> None:
    """``check_needs_no_halo``, for both data formats."""
    context = get_shard_context()
    if context is None or not is_channels_first(layer):
        return check_needs_no_halo(x, y, *window, **options)
    # With a dimension of size 1 behind them, the spatial dimensions lie where it expects.
    sharded_dims = tuple(
        replace(sharded_dim, rank=sharded_dim.rank + 1) for sharded_dim in context.sharded_dims
    )
    with use_shard_context(replace(context, sharded_dims=sharded_dims)):
        return check_needs_no_halo(x[..., None], y[..., None], *window, **options)

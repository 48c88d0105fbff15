"""What our subclasses of Keras's layers share."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import jax
import keras

from flax_xla_ops import ops
from flax_xla_ops._core.dtypes import add_bias
from flax_xla_ops._core.region import current_region, inside
from flax_xla_ops.spmd.halos import check_needs_no_halo

Class = TypeVar("Class", bound=type)

TWINS: dict[type, type] = {}
"""Our class for each stock one."""


def serializable(cls: Class) -> Class:
    """Lets ``.keras`` files name the class."""
    keras.saving.register_keras_serializable("flax_xla_ops")(cls)
    return cls


def twin(cls: Class) -> Class:
    """Marks the replacement for the stock layer of the same name, which weight files rely on."""
    TWINS[getattr(keras.layers, cls.__name__)] = cls
    return serializable(cls)


def array(weight: Any) -> Any:
    """A weight's present value, in the dtype that the layer computes in."""
    return None if weight is None else keras.ops.convert_to_tensor(weight)


def activated(activation: Callable[..., Any] | None, x: jax.Array) -> Any:
    if activation is keras.activations.gelu:
        return ops.gelu(x, approximate=False)
    return x if activation is None else activation(x)


def finished(layer: Any, y: jax.Array) -> Any:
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
    region = current_region()
    if region is None or not is_channels_first(layer):
        return check_needs_no_halo(x, y, *window, **options)
    # With a dimension of size 1 behind them, the spatial dimensions lie where it expects.
    cuts = tuple(replace(cut, rank=cut.rank + 1) for cut in region.cuts)
    with inside(replace(region, cuts=cuts)):
        return check_needs_no_halo(x[..., None], y[..., None], *window, **options)


def children(layer: Any) -> list[Any]:
    """The layers that ``layer`` holds itself. Keras lists them publicly only for models."""
    if isinstance(layer, keras.Model):
        return list(layer.layers)
    return list({id(held): held for held in _layers_in(vars(layer))}.values())


def family(layer: Any) -> list[Any]:
    """``layer`` and every layer below it, once each."""
    found, waiting = {}, [layer]
    while waiting:
        if id(member := waiting.pop()) not in found:
            found[id(member)] = member
            waiting += reversed(children(member))
    return list(found.values())


def is_from_keras(layer: Any) -> bool:
    return type(layer).__module__.startswith("keras.")


def _layers_in(value: Any) -> Iterator[Any]:
    if isinstance(value, keras.Layer):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _layers_in(item)

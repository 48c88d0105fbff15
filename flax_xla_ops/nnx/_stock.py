"""Calling a stock layer's method with some of its attributes replaced."""

from typing import Any, TypeVar

import jax
from flax import nnx

from flax_xla_ops._layers.linear import UpcastingMatmul

_Layer = TypeVar("_Layer", bound=nnx.Module)


def view_as(layer: nnx.Module, cls: type[_Layer], **overrides: Any) -> _Layer:
    """Returns a ``cls`` that shares the layer's variables, with some attributes overridden."""
    view = object.__new__(cls)  # see test_nnx_object_is_rebuilt_from_its_vars
    vars(view).update(vars(layer), **overrides)
    return view


def call_with_upcast_bias(
    layer: Any, stock_cls: type, hook_name: str, *args: Any, **kwargs: Any
) -> jax.Array:
    """Runs ``stock_cls.__call__`` on ``layer``, but adds its bias in at least float32.

    ``hook_name`` is the attribute that holds the layer's matmul or convolution.
    """
    if layer.bias is None:
        return stock_cls.__call__(layer, *args, **kwargs)
    matmul = UpcastingMatmul(getattr(layer, hook_name))
    view = view_as(layer, type(layer), **{hook_name: matmul})
    return matmul.downcast(stock_cls.__call__(view, *args, **kwargs))

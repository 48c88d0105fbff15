"""Calling a stock layer's method with some attributes replaced."""

from typing import Any

from flax import nnx

from flax_xla_ops._layers.linear import UpcastingMatmul


def view(layer: nnx.Module, kind: type, **attributes: Any) -> Any:
    """A ``kind`` that shares the layer's variables."""
    other: Any = object.__new__(kind)
    vars(other).update(vars(layer), **attributes)
    return other


def call_summing_wide(layer: Any, stock: Any, hook: str, *args: Any, **kwargs: Any) -> Any:
    """``stock``'s call, whose product is the attribute ``hook``."""
    if layer.bias is None:
        return stock.__call__(layer, *args, **kwargs)
    product = UpcastingMatmul(getattr(layer, hook))
    viewed = view(layer, type(layer), **{hook: product})
    return product.narrowed(stock.__call__(viewed, *args, **kwargs))

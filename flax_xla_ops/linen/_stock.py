"""Calling a stock layer's method with its matmul or convolution hook replaced."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
from flax import linen

from flax_xla_ops._layers.linear import MatmulFn, UpcastingMatmul, select_matmul


def set_default_hooks(layer: linen.Module, **defaults: MatmulFn) -> None:
    """Sets each hook that the user left as ``None``, applying the layer's ``quantize`` option."""
    for name, default in defaults.items():
        hook = select_matmul(getattr(layer, name), default, getattr(layer, "quantize", None))
        object.__setattr__(layer, name, hook)


def call_with_upcast_bias(
    layer: linen.Module, hook_name: str, stock_call: Callable[..., jax.Array], *args: Any
) -> jax.Array:
    """Runs ``stock_call(*args)``, but adds the layer's bias in at least float32.

    ``hook_name`` is the attribute that holds the layer's matmul or convolution.
    """
    if not layer.use_bias:
        return stock_call(*args)
    matmul = UpcastingMatmul(getattr(layer, hook_name))
    with replace_hook(layer, hook_name, matmul):
        return matmul.downcast(stock_call(*args))


@contextmanager
def replace_hook(layer: linen.Module, name: str, hook: Callable[..., Any]) -> Iterator[None]:
    """Gives the layer another hook, until the block ends."""
    original = getattr(layer, name)
    # Linen modules are frozen, but see test_linen_module_takes_object_setattr.
    object.__setattr__(layer, name, hook)
    try:
        yield
    finally:
        object.__setattr__(layer, name, original)

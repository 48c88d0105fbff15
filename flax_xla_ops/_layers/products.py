"""Which product a layer runs."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from flax_xla_ops.ops.quantized import check_quantize

Product = Callable[..., Any]


def product_for(given: Product | None, ours: Product, quantize: str | None) -> Product:
    """The caller's own hook, or else ``ours``."""
    check_quantize(quantize)
    if given is None or getattr(given, "func", given) is ours:
        return given or ours if quantize is None else _quantized(ours, quantize)
    if quantize is not None:
        raise ValueError(f"quantize is {quantize!r}, but the product is {given!r}. Pass only one.")
    return given


@cache  # equal layers must have equal attributes, or each would compile apart
def _quantized(ours: Product, quantize: str) -> Product:
    return partial(ours, quantize=quantize)

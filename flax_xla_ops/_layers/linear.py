"""Logic of the dense and embedding layers."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp

from flax_xla_ops import ops
from flax_xla_ops._core.dtypes import upcast
from flax_xla_ops.ops._quantization import check_quantize


def lookup(table: jax.Array, inputs: jax.Array) -> jax.Array:
    if not jnp.issubdtype(inputs.dtype, jnp.integer):
        raise ValueError(f"inputs has dtype {inputs.dtype}. Pass integers.")
    return ops.embed(table, jnp.zeros_like(inputs) if len(table) == 1 else inputs)  # as in Flax


class UpcastingMatmul:
    """Stands in for a layer's product during one call, so that the bias meets a wide array."""

    def __init__(self, product: Callable[..., jax.Array]) -> None:
        self._product = product
        self._dtype: Any = None

    def __call__(self, *args: Any, **kwargs: Any) -> jax.Array:
        y = self._product(*args, **kwargs)
        self._dtype = jnp.result_type(y, [x for x in args if isinstance(x, jax.Array)][-1])
        return upcast(y)

    def narrowed(self, y: jax.Array) -> jax.Array:
        """The layer's output, in the dtype that stock gives it."""
        return y if self._dtype in (None, y.dtype) else y.astype(self._dtype)


MatmulFn = Callable[..., Any]


def select_matmul(given: MatmulFn | None, ours: MatmulFn, quantize: str | None) -> MatmulFn:
    """The caller's own hook, or else ``ours``."""
    check_quantize(quantize)
    if given is None or getattr(given, "func", given) is ours:
        return given or ours if quantize is None else _quantized(ours, quantize)
    if quantize is not None:
        raise ValueError(f"quantize is {quantize!r}, but the product is {given!r}. Pass only one.")
    return given


@cache  # equal layers must have equal attributes, or each would compile apart
def _quantized(ours: MatmulFn, quantize: str) -> MatmulFn:
    return partial(ours, quantize=quantize)

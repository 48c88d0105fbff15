"""``quantize="int8"``: matmuls on 8-bit integers, in the forward and the backward pass."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from flax_xla_ops._core.primitives.override import BilinearOverride
from flax_xla_ops._lowering.dispatch import register_lowering
from flax_xla_ops._lowering.portable.int8_matmul import int8_dot_general

_INT8_MATMUL = BilinearOverride(lax.dot_general_p, prefix="int8")
# Quantisation changes the result, so every platform must use this lowering.
register_lowering(_INT8_MATMUL.primitive, int8_dot_general)


def check_quantize(quantize: object) -> None:
    if quantize not in (None, "int8"):
        raise ValueError(f"quantize is {quantize!r}. Pass 'int8' or None.")


def with_int8_matmuls(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Returns ``function`` with each of its ``dot_general``s quantised to int8."""

    def run(*operands: ArrayLike, **options: Any) -> jax.Array:
        for x in operands:
            if not jnp.issubdtype(dtype := jnp.result_type(x), jnp.floating):
                raise ValueError(f"quantize is set, but an operand is {dtype}. Pass real floats.")
        return _INT8_MATMUL.wrap(function)(*operands, **options)

    return run

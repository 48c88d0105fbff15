"""``quantize="int8"``: matrix products on 8-bit integers, in both passes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from flax_xla_ops._core.primitives.override import BilinearOverride
from flax_xla_ops._lowering.dispatch import register_lowering
from flax_xla_ops._lowering.portable.int8_matmul import int8_dot_general


def check_quantize(quantize: Any) -> None:
    if quantize not in (None, "int8"):
        raise ValueError(f"quantize is {quantize!r}. Pass 'int8' or None.")


def with_int8_matmuls(product: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """``product``, with each ``dot_general`` in it on int8."""

    def run(*operands: Any, **options: Any) -> jax.Array:
        for x in operands:
            if not jnp.issubdtype(dtype := jnp.result_type(x), jnp.floating):
                raise ValueError(f"quantize is set, but an operand is {dtype}. Pass real floats.")
        return _INT8.wrap(product)(*operands, **options)

    return run


_INT8 = BilinearOverride(lax.dot_general_p, prefix="int8")
register_lowering(_INT8.primitive, int8_dot_general)  # it changes the result, so all platforms do

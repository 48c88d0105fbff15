"""Computes a float matmul by quantising both operands to 8-bit integers."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from flax_xla_ops._core.dtypes import upcast
from flax_xla_ops._core.shapes import is_static

_INT8_MAX = 127
# An int32 can sum this many products without overflow.
_MAX_TERMS = (2**31 - 1) // _INT8_MAX**2


def int8_dot_general(
    lhs: jax.Array,
    rhs: jax.Array,
    *,
    dimension_numbers: lax.DotDimensionNumbers,
    preferred_element_type: DTypeLike | None,
    **_: Any,
) -> jax.Array:
    """Approximates ``lax.dot_general_p`` by an int8 matmul, rescaled to floats."""
    dtype = preferred_element_type or jnp.result_type(lhs, rhs)
    contracting = dimension_numbers[0]
    if not contracting[0] or lhs.size == 0 or rhs.size == 0:
        return lax.dot_general(lhs, rhs, dimension_numbers, preferred_element_type=dtype)
    (a, a_scale), (b, b_scale) = map(_quantize, (lhs, rhs), contracting)
    scales = lax.dot_general(a_scale, b_scale, dimension_numbers, lax.Precision.HIGHEST)
    return (_dot_without_overflow(a, b, dimension_numbers, scales.dtype) * scales).astype(dtype)


def _quantize(x: jax.Array, contracting: Sequence[int]) -> tuple[jax.Array, jax.Array]:
    """Returns int8 values and their scales.

    Each contracted vector gets a scale of its own, so no example affects another.
    """
    x = upcast(x)
    scale = jnp.abs(x).max(contracting, keepdims=True) / _INT8_MAX
    return jnp.rint(x / jnp.where(scale == 0, 1, scale)).astype("int8"), scale


def _dot_without_overflow(
    a: jax.Array, b: jax.Array, numbers: lax.DotDimensionNumbers, dtype: DTypeLike
) -> jax.Array:
    """Contracts int8 operands in int32, halving sums that could overflow, to give ``dtype``."""
    (a_dims, b_dims), _ = numbers
    sizes = [a.shape[dim] for dim in a_dims]
    if not is_static(*sizes):  # the sum may be of any length
        return lax.dot_general(a.astype(dtype), b.astype(dtype), numbers)
    if math.prod(sizes) <= _MAX_TERMS:
        return lax.dot_general(a, b, numbers, preferred_element_type="int32").astype(dtype)
    longest, half = sizes.index(max(sizes)), max(sizes) // 2
    a_first, a_rest = jnp.split(a, [half], a_dims[longest])
    b_first, b_rest = jnp.split(b, [half], b_dims[longest])
    first = _dot_without_overflow(a_first, b_first, numbers, dtype)
    return first + _dot_without_overflow(a_rest, b_rest, numbers, dtype)

"""Matrix products on 8-bit integers, whose gradients are such products too."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from flax_xla_ops._core.dtypes import upcast
from flax_xla_ops._core.shapes import is_static

_LARGEST = 127
_MOST_TERMS = (2**31 - 1) // _LARGEST**2
"""That an int32 can sum."""


def int8_dot_general(
    lhs: jax.Array, rhs: jax.Array, *, dimension_numbers: Any, preferred_element_type: Any, **_: Any
) -> jax.Array:
    dtype = preferred_element_type or jnp.result_type(lhs, rhs)
    summed = dimension_numbers[0]
    if not summed[0] or lhs.size == 0 or rhs.size == 0:
        return lax.dot_general(lhs, rhs, dimension_numbers, preferred_element_type=dtype)
    (a, a_step), (b, b_step) = map(_rounded, (lhs, rhs), summed)
    steps = lax.dot_general(a_step, b_step, dimension_numbers, lax.Precision.HIGHEST)
    return (_exact_sum(a, b, dimension_numbers, steps.dtype) * steps).astype(dtype)


def _rounded(x: jax.Array, summed: Sequence[int]) -> tuple[jax.Array, jax.Array]:
    """Each vector that is summed over gets a step of its own, so no example affects another."""
    x = upcast(x)
    step = jnp.abs(x).max(summed, keepdims=True) / _LARGEST
    return jnp.rint(x / jnp.where(step == 0, 1, step)).astype("int8"), step


def _exact_sum(a: jax.Array, b: jax.Array, numbers: Any, dtype: Any) -> jax.Array:
    sizes = [a.shape[dim] for dim in numbers[0][0]]
    if not is_static(*sizes):  # the sum may be of any length
        return lax.dot_general(a.astype(dtype), b.astype(dtype), numbers)
    if math.prod(sizes) <= _MOST_TERMS:
        return lax.dot_general(a, b, numbers, preferred_element_type="int32").astype(dtype)
    longest = sizes.index(max(sizes))
    halves = (
        jnp.split(x, [max(sizes) // 2], dims[longest])
        for x, dims in zip((a, b), numbers[0], strict=True)
    )
    (a_first, a_rest), (b_first, b_rest) = halves
    return _exact_sum(a_first, b_first, numbers, dtype) + _exact_sum(a_rest, b_rest, numbers, dtype)

"""Dequantising packed bytes, and rounding floats to fewer bits."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from flax_xla_ops.xla._arguments import checks as check
from flax_xla_ops.xla._decorators import xla_op


@xla_op
def xla_dequantize(
    input: ArrayLike,
    min_range: float,
    max_range: float,
    mode: str,
    transpose_output: bool,
    name: str | None = None,
) -> jax.Array:
    """Unpacks each uint32 into four bytes, most significant first, and scales them to a range.

    Args:
        input: A uint32 array, of rank 1 or more.
        min_range: The value of the byte 0.
        max_range: The value of the byte 255.
        mode: ``"MIN_COMBINED"``, the only mode that XLA has.
        transpose_output: Whether to reverse the order of the result's dimensions.
        name: An optional ``jax.named_scope`` for the op.

    Returns:
        ``byte * ((max_range - min_range) / 255) + min_range``, rounded to bfloat16 at every step.
        Its last dimension, before any transpose, is four times that of ``input``.

    Examples:
        >>> words = jnp.array([0x00010203], "uint32")
        >>> xla_dequantize(words, 0.0, 510.0, "MIN_COMBINED", False).tolist()
        [0.0, 2.0, 4.0, 6.0]
    """
    check.one_of("mode", mode, ["MIN_COMBINED"])
    words = check.array_of_dtype("input", input, np.dtype("uint32"), "which holds four bytes")
    check.non_scalar("input", words)
    low, high = (
        check.scalar(label, check.array(label, bound, "real numbers or booleans"))
        for label, bound in (("min_range", min_range), ("max_range", max_range))
    )
    values = _dequantize(words, low, high)
    return values.T if check.flag("transpose_output", transpose_output) else values


@xla_op
def xla_reduce_precision(
    operand: ArrayLike, exponent_bits: int, mantissa_bits: int, name: str | None = None
) -> jax.Array:
    """Rounds floats to a format with fewer bits, as ``lax.reduce_precision`` does.

    Derivatives are rounded in the same way.

    Args:
        operand: An array of floats.
        exponent_bits: The format's number of exponent bits, at least 1.
        mantissa_bits: The format's number of mantissa bits, at least 0.
        name: An optional ``jax.named_scope`` for the op.

    Returns:
        The rounded values, in the dtype of ``operand``.

    Examples:
        >>> print(xla_reduce_precision(jnp.array([1.1, 1.3]), 8, 2))
        [1.   1.25]
    """
    return lax.reduce_precision(
        check.array("operand", operand, "floats"),
        check.constant("exponent_bits", exponent_bits, [], minimum=1),
        check.constant("mantissa_bits", mantissa_bits, [], minimum=0),
    )


@jax.jit
def _dequantize(words: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
    # XLA may drop a conversion to bfloat16 between two steps, but it keeps a reduce_precision.
    round_to_bfloat16 = partial(lax.reduce_precision, exponent_bits=8, mantissa_bits=7)
    low, high = (round_to_bfloat16(x.astype("float32")) for x in (low, high))
    scale = round_to_bfloat16(round_to_bfloat16(high - low) / 255)
    shifts = jnp.expand_dims(np.array([24, 16, 8, 0], "uint32"), range(words.ndim))
    levels = lax.collapse(words[..., None] >> shifts & 255, words.ndim - 1).astype("float32")
    return (round_to_bfloat16(levels * scale) + low).astype(jnp.bfloat16)

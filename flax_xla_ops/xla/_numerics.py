"""Dequantizing, rounding and random bits."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from flax_xla_ops.ops._random_bits import random_bits
from flax_xla_ops.xla._arguments import checks as check
from flax_xla_ops.xla._decorators import blaming, xla_op

_THREE_FRY = 2
_ALGORITHMS = {
    1: lax.RandomAlgorithm.RNG_PHILOX,
    _THREE_FRY: lax.RandomAlgorithm.RNG_THREE_FRY,
    3: lax.RandomAlgorithm.RNG_DEFAULT,
}


class XlaRngBitGeneratorOutput(NamedTuple):
    output_key: jax.Array
    output: jax.Array


@xla_op
def xla_dequantize(
    input: ArrayLike,
    min_range: float,
    max_range: float,
    mode: str,
    transpose_output: bool,
    name: str | None = None,
) -> jax.Array:
    """Unpacks each uint32 into four bytes, most significant first, and scales them.

    The result is ``byte * ((max_range - min_range) / 255) + min_range``, rounded to bfloat16
    at every step. ``mode`` must be ``"MIN_COMBINED"``. ``transpose_output`` reverses all axes.
    """
    check.one_of("mode", mode, ["MIN_COMBINED"])
    words = check.of_dtype("input", input, np.dtype("uint32"), "which holds four bytes")
    if not words.ndim:
        raise ValueError("input is a scalar. Pass an array of rank 1 or more.")
    given = ("min_range", min_range), ("max_range", max_range)
    bounds = [
        check.scalar(label, check.array(label, x, "real numbers or booleans")) for label, x in given
    ]
    values = _dequantized(words, *bounds)
    return values.T if check.flag("transpose_output", transpose_output) else values


@xla_op
def xla_reduce_precision(
    operand: ArrayLike, exponent_bits: int, mantissa_bits: int, name: str | None = None
) -> jax.Array:
    """``lax.reduce_precision``. Derivatives are rounded in the same way."""
    return lax.reduce_precision(
        check.array("operand", operand, "floats"),
        check.constant("exponent_bits", exponent_bits, [], least=1),
        check.constant("mantissa_bits", mantissa_bits, [], least=0),
    )


@xla_op
def xla_rng_bit_generator(
    algorithm: Any,
    initial_state: ArrayLike,
    shape: Any,
    dtype: DTypeLike = np.uint64,
    name: str | None = None,
) -> XlaRngBitGeneratorOutput:
    """Random bits, and the state after them.

    Args:
        algorithm: 1 is Philox, 2 is ThreeFry, and 3 is the platform's choice.
        initial_state: uint64 ``[2]``, or for Philox ``[3]``. Without 64-bit types, pass the
            same bits as uint32 ``[4]`` or ``[6]``, low word first.
        shape: The output's.
        dtype: An unsigned integer.
        name: A scope for profiles.
    """
    if not isinstance(algorithm, lax.RandomAlgorithm):
        number = check.one_of("algorithm", check.constant("algorithm", algorithm, []), [1, 2, 3])
        algorithm = _ALGORITHMS[number]
    if isinstance(initial_state, list | tuple) and all(type(x) is int for x in initial_state):
        with blaming("initial_state"):
            initial_state = np.array(initial_state, "u4" if len(initial_state) > 3 else "u8")
    dtype = check.dtype_of("dtype", dtype, "unsigned integers")
    for label, asked, otherwise in (
        ("initial_state has dtype", getattr(initial_state, "dtype", None), "its view as uint32"),
        ("dtype is", dtype, "dtype=jnp.uint32"),
    ):
        if asked == np.uint64 and not jax.config.jax_enable_x64:
            raise TypeError(
                f"{label} uint64, which needs 64-bit mode. Set jax_enable_x64, or pass {otherwise}."
            )
    state = check.array("initial_state", initial_state, "unsigned integers")
    sizes = (16,) if algorithm == _ALGORITHMS[_THREE_FRY] else (16, 24)
    if state.ndim != 1 or state.dtype.itemsize < 4 or state.nbytes not in sizes:
        raise ValueError(
            f"initial_state is {state.dtype}{list(state.shape)}. Pass uint64[2] or uint32[4]; "
            "Philox also takes uint64[3] or uint32[6]."
        )
    shape = check.constant("shape", shape, [None], least=0)
    return XlaRngBitGeneratorOutput(*random_bits(state, shape, dtype, algorithm))


@jax.jit
def _dequantized(words: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
    # XLA may skip a plain conversion to bfloat16 between two steps, but not this.
    rounded = partial(lax.reduce_precision, exponent_bits=8, mantissa_bits=7)
    low, high = (rounded(x.astype("float32")) for x in (low, high))
    step = rounded(rounded(high - low) / 255)
    shifts = jnp.expand_dims(np.array([24, 16, 8, 0], "uint32"), range(words.ndim))
    levels = lax.collapse(words[..., None] >> shifts & 255, words.ndim - 1).astype("float32")
    return (rounded(levels * step) + low).astype(jnp.bfloat16)

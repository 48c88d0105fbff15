"""XLA's random bit generator."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from flax_xla_ops.ops._random_bits import random_bits
from flax_xla_ops.xla._arguments import checks as check
from flax_xla_ops.xla._arguments.errors import prefix_errors
from flax_xla_ops.xla._arguments.types import StaticInt, StaticInts
from flax_xla_ops.xla._decorators import xla_op

# TensorFlow's numbering, which is not lax's.
_ALGORITHMS = {
    1: lax.RandomAlgorithm.RNG_PHILOX,
    2: lax.RandomAlgorithm.RNG_THREE_FRY,
    3: lax.RandomAlgorithm.RNG_DEFAULT,
}


class XlaRngBitGeneratorOutput(NamedTuple):
    """The generator's next state, and the random bits."""

    output_key: jax.Array
    output: jax.Array


@xla_op
def xla_rng_bit_generator(
    algorithm: StaticInt | lax.RandomAlgorithm,
    initial_state: ArrayLike | Sequence[int],
    shape: StaticInts,
    dtype: DTypeLike = np.uint64,
    name: str | None = None,
) -> XlaRngBitGeneratorOutput:
    """Generates random bits from an explicit state, and advances the state.

    Args:
        algorithm: 1 for Philox, 2 for ThreeFry, 3 for the platform's choice, or a
            ``lax.RandomAlgorithm``.
        initial_state: uint64 ``[2]``, or for Philox ``[3]``. Without 64-bit mode, pass the same
            bits as uint32 ``[4]`` or ``[6]``, low word first.
        shape: The shape of the random bits.
        dtype: Their dtype, an unsigned integer.
        name: An optional ``jax.named_scope`` for the op.

    Returns:
        The named tuple ``(output_key, output)``: the next state, and the random bits.

    Raises:
        TypeError: If ``initial_state`` or ``dtype`` is uint64, and 64-bit mode is off.

    Examples:
        >>> state, bits = xla_rng_bit_generator(1, jnp.zeros(4, "uint32"), [2], "uint32")
        >>> print(state, [hex(word) for word in bits.tolist()])
        [0 0 1 0] ['0x6627e8d5', '0xe169c58d']
    """
    if not isinstance(algorithm, lax.RandomAlgorithm):
        number = check.constant("algorithm", algorithm, [])
        algorithm = _ALGORITHMS[check.one_of("algorithm", number, list(_ALGORITHMS))]
    if isinstance(initial_state, list | tuple) and all(type(x) is int for x in initial_state):
        with prefix_errors("initial_state"):
            word_dtype = "uint32" if len(initial_state) > 3 else "uint64"
            initial_state = np.array(initial_state, word_dtype)
    dtype = check.dtype("dtype", dtype, "unsigned integers")
    state_dtype = getattr(initial_state, "dtype", None)
    _check_x64_mode("initial_state has dtype", state_dtype, "its view as uint32")
    _check_x64_mode("dtype is", dtype, "dtype=jnp.uint32")
    state = check.array("initial_state", initial_state, "unsigned integers")
    allowed_nbytes = (16,) if algorithm == lax.RandomAlgorithm.RNG_THREE_FRY else (16, 24)
    if state.ndim != 1 or state.dtype.itemsize < 4 or state.nbytes not in allowed_nbytes:
        raise ValueError(
            f"initial_state is {state.dtype}{list(state.shape)}. Pass uint64[2] or uint32[4]; "
            "Philox also takes uint64[3] or uint32[6]."
        )
    sizes = check.constant("shape", shape, [None], minimum=0)
    return XlaRngBitGeneratorOutput(*random_bits(state, sizes, dtype, algorithm))


def _check_x64_mode(subject: str, dtype: np.dtype | None, alternative: str) -> None:
    if dtype == np.uint64 and not jax.config.jax_enable_x64:
        raise TypeError(
            f"{subject} uint64, which needs 64-bit mode. Set jax_enable_x64, or pass {alternative}."
        )

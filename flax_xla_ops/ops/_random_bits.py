"""XLA's random bit generators, with every state that XLA takes."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from flax_xla_ops._core.primitives.rules import make_primitive


@partial(jax.jit, static_argnums=(1, 2, 3))
def random_bits(
    state: jax.Array, shape: tuple[int, ...], dtype: np.dtype, algorithm: lax.RandomAlgorithm
) -> tuple[jax.Array, jax.Array]:
    """``lax.rng_bit_generator``, which also takes Philox's 192-bit state.

    Under ``vmap`` each state gives its own bits, where lax uses only the first.
    """

    @jax.custom_batching.sequential_vmap
    def generate(state: jax.Array) -> Any:
        if state.nbytes == 16:
            return tuple(lax.rng_bit_generator(state, shape, dtype, algorithm))
        return tuple(_long_philox_p.bind(state, shape=shape, dtype=dtype))

    return generate(state)


def _result_types(state: Any, *, shape: tuple[int, ...], dtype: np.dtype) -> list[Any]:
    whole = jax.NamedSharding(state.sharding.mesh, jax.P())
    return [state, state.update(shape=shape, dtype=dtype, sharding=whole)]


def _lower(ctx: mlir.LoweringRuleContext, state: Any, *, shape: Any, dtype: np.dtype) -> Any:
    def tensor(shape: Any, bits: int) -> Any:
        return ir.RankedTensorType.get(list(shape), ir.IntegerType.get_unsigned(bits))

    given, words = state.type, tensor([3], 64)
    halves = tensor([3, 2], 32) if given != words else words
    state = stablehlo.bitcast_convert(words, stablehlo.reshape(halves, state))
    philox = stablehlo.RngAlgorithmAttr.get("PHILOX")
    output = tensor(shape, 8 * dtype.itemsize)
    state, bits = stablehlo.RngBitGeneratorOp(words, output, philox, state).results
    return [stablehlo.reshape(given, stablehlo.bitcast_convert(halves, state)), bits]


_long_philox_p = make_primitive("long_philox", _result_types)
_long_philox_p.multiple_results = True
mlir.register_lowering(_long_philox_p, _lower)

"""XLA's random bit generators, for every size of state that XLA accepts."""

from collections.abc import Sequence
from functools import partial

import jax
import numpy as np
from jax import lax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from flax_xla_ops._core import compat
from flax_xla_ops._core.primitives.rules import make_primitive
from flax_xla_ops._core.types import Aval, Shape


@partial(jax.jit, static_argnums=(1, 2, 3))
def random_bits(
    state: jax.Array, shape: Shape, dtype: np.dtype, algorithm: lax.RandomAlgorithm
) -> tuple[jax.Array, jax.Array]:
    """Computes ``lax.rng_bit_generator``, but also accepts Philox's 192-bit state.

    Under ``vmap`` each state generates its own bits, whereas lax uses only the first.
    """

    @jax.custom_batching.sequential_vmap
    def generate(state: jax.Array) -> tuple[jax.Array, ...]:
        if state.nbytes == 16:
            return tuple(lax.rng_bit_generator(state, shape, dtype, algorithm))
        return tuple(_long_philox_p.bind(state, shape=shape, dtype=dtype))

    return generate(state)


def _long_philox_abstract_eval(state: Aval, *, shape: Shape, dtype: np.dtype) -> list[Aval]:
    replicated = jax.NamedSharding(state.sharding.mesh, jax.P())
    return [state, state.update(shape=shape, dtype=dtype, sharding=replicated)]


def _long_philox_lowering(
    ctx: compat.LoweringRuleContext, state: ir.Value, *, shape: Shape, dtype: np.dtype
) -> list[ir.Value]:
    """Lowers to XLA's Philox, whose state is ``uint64[3]``. Ours may also be ``uint32[6]``."""

    def unsigned_tensor(shape: Sequence[int], bits: int) -> ir.Type:
        return ir.RankedTensorType.get(list(shape), ir.IntegerType.get_unsigned(bits))

    state_type, xla_state_type = state.type, unsigned_tensor([3], 64)
    bitcast_type = xla_state_type if state_type == xla_state_type else unsigned_tensor([3, 2], 32)
    state = stablehlo.bitcast_convert(xla_state_type, stablehlo.reshape(bitcast_type, state))
    philox = stablehlo.RngAlgorithmAttr.get("PHILOX")
    bits_type = unsigned_tensor(shape, 8 * dtype.itemsize)
    state, bits = stablehlo.RngBitGeneratorOp(xla_state_type, bits_type, philox, state).results
    return [stablehlo.reshape(state_type, stablehlo.bitcast_convert(bitcast_type, state)), bits]


_long_philox_p = make_primitive("long_philox", _long_philox_abstract_eval)
_long_philox_p.multiple_results = True
compat.register_lowering(_long_philox_p, _long_philox_lowering)

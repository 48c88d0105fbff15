"""``einsum`` and ``dot_general``."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, Primitive, subjaxprs

from flax_xla_ops._core.dtypes import is_narrow

dot_general = lax.dot_general


def einsum(subscripts: Any, /, *operands: Any, **options: Any) -> jax.Array:
    """``jnp.einsum``, with its arguments. Narrow floats are always summed in float32.

    Example:
        >>> x = jnp.ones((32, 32), jnp.bfloat16)
        >>> print(ops.einsum("ab,c->c", x, x[0, :1]))
        [1024]
    """
    arguments = (subscripts, *operands)
    if any(is_narrow(x.dtype) for x in arguments if hasattr(x, "dtype")):
        traced = jax.make_jaxpr(lambda: jnp.einsum(*arguments, **options))()
        dtype = traced.out_avals[0].dtype
        # Products accumulate in float32 already. Labels that one operand sums alone do not.
        if is_narrow(dtype) and {lax.reduce_p, lax.reduce_sum_p} & {*_primitives(traced.jaxpr)}:
            wide: dict[str, Any] = options | {"preferred_element_type": jnp.float32}
            return jnp.einsum(*arguments, **wide).astype(dtype)
    return jnp.einsum(*arguments, **options)


def _primitives(jaxpr: Jaxpr) -> Iterator[Primitive]:
    yield from (eqn.primitive for eqn in jaxpr.eqns)
    for inner in subjaxprs(jaxpr):
        yield from _primitives(inner)

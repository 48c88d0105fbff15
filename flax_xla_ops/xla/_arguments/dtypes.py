"""Weak types, and the dtypes in which a contraction of mixed operands runs."""

import jax
import jax.numpy as jnp
import numpy as np


def is_weak_scalar(x: jax.Array) -> bool:
    """Returns whether ``x`` stands for a Python number.

    ``jnp.full(3, 1.0)`` is weakly typed too, but counts as an array.
    """
    return x.weak_type and not x.ndim


def is_untyped(value: object) -> bool:
    """Returns whether ``value`` holds only Python numbers and weak scalars."""
    return all(
        is_weak_scalar(x) if isinstance(x, jax.Array) else type(x) in (bool, int, float, complex)
        for x in jax.tree.leaves(value, is_leaf=lambda x: x is None)
    )


def cast(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """Returns ``x.astype(dtype)``, but skips a no-op, which is slow under eager differentiation."""
    return x if x.dtype == dtype and not x.weak_type else x.astype(dtype)


def contraction_dtypes(lhs: np.dtype, rhs: np.dtype, result: np.dtype) -> tuple[np.dtype, np.dtype]:
    """Returns an operand dtype and an accumulator dtype that lax accepts and that lose nothing."""
    operand = _promote_losslessly(lhs, rhs)
    accumulator = _promote_losslessly(operand, result)
    # lax upcasts the operands by itself only within one family of dtypes.
    families = jnp.floating, jnp.signedinteger, jnp.unsignedinteger
    if any(jnp.issubdtype(operand, f) and jnp.issubdtype(accumulator, f) for f in families):
        return operand, accumulator
    return accumulator, accumulator


def _promote_losslessly(a: np.dtype, b: np.dtype) -> np.dtype:
    """Returns a dtype that holds both. Integers wrap the same way in any wide enough dtype."""
    if a == b:
        return a
    if a.kind in "iu" and b.kind in "iu":
        promoted = jnp.promote_types(a, b)
        return jax.dtypes.canonicalize_dtype(promoted if promoted.kind in "iu" else np.int64)
    return jnp.result_type(*(x if x.itemsize > 2 else np.float32 for x in (a, b)), np.float32)

"""Checks and small operations on batches of matrices, which the decompositions share."""

from collections.abc import Callable
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from flax_xla_ops._core.meshes import auto_partition
from flax_xla_ops._core.types import PyTree


def as_matrices(a: ArrayLike, *, square: bool) -> jax.Array:
    """Returns ``a`` as an inexact array, checked to have shape ``[..., rows, columns]``."""
    a = jnp.asarray(a)
    if a.ndim < 2 or (square and a.shape[-1] != a.shape[-2]):
        raise ValueError(f"a has shape {a.shape}. Pass [..., {'n' if square else 'm'}, n].")
    return a if jnp.issubdtype(a.dtype, jnp.inexact) else a.astype(float)


def call_on_full_matrices(function: Callable[[jax.Array], PyTree], a: jax.Array) -> PyTree:
    """Returns ``function(a)``, in which Explicit axes shard only the batch dimensions."""
    return auto_partition(function, [a], jax.P(*jax.typeof(a).sharding.spec[:-2]))


def matmul(*factors: jax.Array) -> jax.Array:
    """Multiplies a chain of matrices, never at an accelerator's reduced precision."""
    return reduce(partial(jnp.matmul, precision="highest"), factors)


def adjoint(a: jax.Array) -> jax.Array:
    return a.mT.conj()


def hermitian_part(a: jax.Array) -> jax.Array:
    return a / 2 + adjoint(a) / 2


def skew_hermitian_part(a: jax.Array) -> jax.Array:
    return (a - adjoint(a)) / 2


def diagonal_mask(a: jax.Array) -> jax.Array:
    return jnp.eye(a.shape[-1], dtype=bool)


def diagonal(a: jax.Array) -> jax.Array:
    return jnp.where(diagonal_mask(a), a, 0).sum(-1)


def from_diagonal(values: jax.Array) -> jax.Array:
    return jnp.where(diagonal_mask(values), values[..., None], 0)


def max_abs_per_column(a: jax.Array) -> jax.Array:
    return abs(a).max(-2, initial=0)

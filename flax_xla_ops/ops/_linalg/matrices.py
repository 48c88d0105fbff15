"""What the decompositions share about their input."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from flax_xla_ops._core.meshes import auto_partition


def as_matrices(a: ArrayLike, *, square: bool) -> jax.Array:
    """``a`` as an inexact array, checked to be ``[..., rows, columns]``."""
    a = jnp.asarray(a)
    if a.ndim < 2 or (square and a.shape[-1] != a.shape[-2]):
        raise ValueError(f"a has shape {a.shape}. Pass [..., {'n' if square else 'm'}, n].")
    return a if jnp.issubdtype(a.dtype, jnp.inexact) else a.astype(float)


def on_whole_matrices(run: Callable[..., Any], a: jax.Array) -> Any:
    """``run(a)``. On Explicit axes the results keep only the split of the batch."""
    return auto_partition(run, [a], jax.P(*jax.typeof(a).sharding.spec[:-2]))


def adjoint(a: jax.Array) -> jax.Array:
    return a.mT.conj()


def hermitian_part(a: jax.Array) -> jax.Array:
    return a / 2 + adjoint(a) / 2


def product(*factors: jax.Array) -> jax.Array:
    """A chain of matrix products, never at an accelerator's reduced precision."""
    first, *rest = factors
    for factor in rest:
        first = jnp.matmul(first, factor, precision="highest")
    return first


def diagonal(a: jax.Array) -> jax.Array:
    return jnp.where(is_diagonal(a), a, 0).sum(-1)


def is_diagonal(a: jax.Array) -> jax.Array:
    return jnp.eye(a.shape[-1], dtype=bool)


def from_diagonal(values: jax.Array) -> jax.Array:
    return jnp.where(is_diagonal(values), values[..., None], 0)

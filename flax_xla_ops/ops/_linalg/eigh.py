"""``eigh``."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from flax_xla_ops._core.dtypes import upcast
from flax_xla_ops._core.primitives.linear_map import linear_map
from flax_xla_ops.ops._linalg import matrices as m
from flax_xla_ops.ops._linalg.gaps import Side, largest_by_column, torque_over_gap, turn_rate


class EighResult(NamedTuple):
    eigenvalues: jax.Array
    eigenvectors: jax.Array


@partial(jax.jit, static_argnames=("UPLO", "symmetrize_input"))
def eigh(a: ArrayLike, UPLO: str | None = None, symmetrize_input: bool = True) -> EighResult:
    """``jnp.linalg.eigh``, with gradients at tied eigenvalues.

    The gradient is exact for a loss on isolated vectors, on the values alone, or on
    subspaces with the values unused. A loss on both the values and tied vectors gives NaN,
    because its cotangents do not determine it: use ``matrix_function``. In forward mode
    the tangents of tied vectors are NaN, and all others are exact.

    Args:
        a: ``[..., n, n]``, Hermitian. Narrow floats are decomposed in float32.
        UPLO: Which triangle is read without ``symmetrize_input``: ``"L"`` (default) or ``"U"``.
        symmetrize_input: Decompose ``(a + aᴴ) / 2``.

    Returns:
        The eigenvalues, ascending, and the eigenvectors as columns.

    Examples:
        >>> def loss(a):
        ...     top = ops.eigh(a).eigenvectors[:, -1]
        ...     return top[0] * top[1]
        >>> print(f"{jax.grad(loss)(jnp.diag(jnp.array([4.0, 1.0, 1.0])))[0, 1]:.4f}")
        0.1667
    """
    a = m.as_matrices(a, square=True)
    if UPLO not in (None, "L", "U"):
        raise ValueError(f"UPLO is {UPLO!r}. Pass 'L' or 'U'.")

    def run(whole: jax.Array) -> tuple[jax.Array, jax.Array]:
        if not symmetrize_input:
            lower = m.adjoint(whole) if UPLO == "U" else whole
            whole = jnp.where(jnp.tri(a.shape[-1], dtype=bool), lower, m.adjoint(lower))
        return _eigh(m.hermitian_part(whole), float(jnp.finfo(a.dtype).eps))

    w, v = m.on_whole_matrices(run, upcast(a))
    return EighResult(w.astype(a.real.dtype), v.astype(a.dtype))


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _eigh(a: jax.Array, epsilon: float) -> tuple[jax.Array, jax.Array]:
    w, v = jnp.linalg.eigh(a, symmetrize_input=False)
    return w, v


@_eigh.defjvp
def _eigh_jvp(epsilon: float, primals: Any, tangents: Any) -> Any:
    results = _eigh(*primals, epsilon)
    return results, tuple(linear_map(_forward, partial(_backward, epsilon), results, tangents))


def _forward(known: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> list[jax.Array]:
    w, v = known
    coupling = m.product(m.adjoint(v), *tangents, v)
    between = jnp.where(m.is_diagonal(v), 0, coupling)
    turn = turn_rate(between, w[..., None, :] - w[..., None])
    return [m.diagonal(coupling).real, m.product(v, turn)]


def _backward(epsilon: float, known: Sequence[jax.Array], cotangents: Any) -> list[jax.Array]:
    (w, v), (by_w, by_v) = known, cotangents
    inner = jnp.zeros_like(v) if by_w is None else m.from_diagonal(by_w.astype(v.dtype))
    if by_v is not None:  # JAX's complex cotangents are conjugated gradients
        overlap = m.product(m.adjoint(v), by_v.conj())
        side = Side(w, by_w, largest_by_column(overlap))
        torque = (overlap - m.adjoint(overlap)) / 2
        turn = torque_over_gap(torque, side.as_rows(), side.as_columns(), epsilon)
        inner = jnp.where(m.is_diagonal(v), inner, turn)
    return [m.product(v, inner, m.adjoint(v)).conj()]

"""``eigh``, with a derivative rule that handles tied eigenvalues."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from flax_xla_ops._core.dtypes import upcast
from flax_xla_ops._core.primitives.linear_map import linear_map
from flax_xla_ops.ops._linalg.gaps import Spectrum, divide_cotangent_by_gap, divide_tangent_by_gap
from flax_xla_ops.ops._linalg.matrices import (
    adjoint,
    as_matrices,
    call_on_full_matrices,
    diagonal,
    diagonal_mask,
    from_diagonal,
    hermitian_part,
    matmul,
    max_abs_per_column,
    skew_hermitian_part,
)


class EighResult(NamedTuple):
    """The result of ``eigh``, with the fields of ``jnp.linalg.eigh``'s."""

    eigenvalues: jax.Array
    eigenvectors: jax.Array


@partial(jax.jit, static_argnames=("UPLO", "symmetrize_input"))
def eigh(a: ArrayLike, UPLO: str | None = None, symmetrize_input: bool = True) -> EighResult:
    """Computes ``jnp.linalg.eigh``, with gradients at tied eigenvalues.

    The gradient is exact for a loss on isolated vectors, on the values alone, or on
    subspaces with the values unused. A loss on both the values and tied vectors gives NaN,
    because its cotangents do not determine it: use ``matrix_function``. In forward mode
    the tangents of tied vectors are NaN, and all others are exact.

    Args:
        a: Hermitian, of shape ``[..., n, n]``. Low-precision floats are decomposed in float32.
        UPLO: Which triangle is read without ``symmetrize_input``: ``"L"`` (default) or ``"U"``.
        symmetrize_input: Whether to decompose ``(a + aᴴ) / 2``.

    Returns:
        The eigenvalues, ascending, and the eigenvectors as columns.

    Raises:
        ValueError: If ``a`` is not square, or ``UPLO`` is unknown.

    Examples:
        >>> def loss(a):
        ...     top = ops.eigh(a).eigenvectors[:, -1]
        ...     return top[0] * top[1]
        >>> print(f"{jax.grad(loss)(jnp.diag(jnp.array([4.0, 1.0, 1.0])))[0, 1]:.4f}")
        0.1667
    """
    a = as_matrices(a, square=True)
    if UPLO not in (None, "L", "U"):
        raise ValueError(f"UPLO is {UPLO!r}. Pass 'L' or 'U'.")

    def run(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
        if not symmetrize_input:
            lower = adjoint(matrix) if UPLO == "U" else matrix
            matrix = jnp.where(jnp.tri(a.shape[-1], dtype=bool), lower, adjoint(lower))
        return _eigh(hermitian_part(matrix), float(jnp.finfo(a.dtype).eps))

    w, v = call_on_full_matrices(run, upcast(a))
    return EighResult(w.astype(a.real.dtype), v.astype(a.dtype))


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _eigh(a: jax.Array, epsilon: float) -> tuple[jax.Array, jax.Array]:
    w, v = jnp.linalg.eigh(a, symmetrize_input=False)
    return w, v


@_eigh.defjvp
def _eigh_jvp(
    epsilon: float, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[tuple[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]:
    w, v = _eigh(*primals, epsilon)
    dw, dv = linear_map(_push_forward, partial(_pull_back, epsilon), (w, v), tangents)
    return (w, v), (dw, dv)


def _push_forward(residuals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> list[jax.Array]:
    """Returns the tangents of the eigenvalues and of the eigenvectors."""
    (w, v), (da,) = residuals, tangents
    projected = matmul(adjoint(v), da, v)
    off_diagonal = jnp.where(diagonal_mask(v), 0, projected)
    rotation = divide_tangent_by_gap(off_diagonal, w[..., None, :] - w[..., None])
    return [diagonal(projected).real, matmul(v, rotation)]


def _pull_back(
    epsilon: float, residuals: Sequence[jax.Array], cotangents: Sequence[jax.Array | None]
) -> list[jax.Array]:
    """Transposes ``_push_forward``. The cotangent of an unused output is ``None``."""
    (w, v), (w_ct, v_ct) = residuals, cotangents
    projected = jnp.zeros_like(v) if w_ct is None else from_diagonal(w_ct.astype(v.dtype))
    if v_ct is not None:
        overlap = matmul(adjoint(v), v_ct.conj())  # JAX's cotangents are conjugated gradients.
        spectrum = Spectrum(w, w_ct, max_abs_per_column(overlap))
        off_diagonal = divide_cotangent_by_gap(
            skew_hermitian_part(overlap), spectrum.as_rows(), spectrum.as_columns(), epsilon
        )
        projected = jnp.where(diagonal_mask(v), projected, off_diagonal)
    return [matmul(v, projected, adjoint(v)).conj()]

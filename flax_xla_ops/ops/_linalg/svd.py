"""``svd``, with a derivative rule that handles tied and zero singular values.

The derivative is that of the Hermitian matrix ``[[0, A], [Aᴴ, 0]]``, whose eigenvalues are
``s``, ``-s`` and a zero for each extra row of a tall ``A``. So there are three kinds of gap:

- ``s[j] - s[i]`` gives the rotation that is *common* to U and V.
- ``s[j] + s[i]`` gives the rotation that is *opposite* in U and V.
- ``s[j]`` gives the *outward* rotation of U into its orthogonal complement, ``u_perp``.

No singular value is ever squared, so small ones do not underflow.
"""

from collections.abc import Sequence
from functools import partial
from typing import Literal, NamedTuple, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from flax_xla_ops._core.dtypes import upcast
from flax_xla_ops._core.primitives.linear_map import linear_map
from flax_xla_ops._core.types import PyTree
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


class SVDResult(NamedTuple):
    """The result of ``svd``, with the fields of ``jnp.linalg.svd``'s."""

    U: jax.Array
    S: jax.Array
    Vh: jax.Array


@overload
def svd(
    a: ArrayLike,
    full_matrices: bool = ...,
    compute_uv: Literal[True] = ...,
    hermitian: bool = ...,
    subset_by_index: tuple[int, int] | None = ...,
) -> SVDResult: ...


@overload
def svd(
    a: ArrayLike,
    full_matrices: bool = ...,
    compute_uv: bool = ...,
    hermitian: bool = ...,
    subset_by_index: tuple[int, int] | None = ...,
) -> PyTree: ...


@partial(jax.jit, static_argnames=("full_matrices", "compute_uv", "hermitian", "subset_by_index"))
def svd(
    a: ArrayLike,
    full_matrices: bool = True,
    compute_uv: bool = True,
    hermitian: bool = False,
    subset_by_index: tuple[int, int] | None = None,
) -> PyTree:
    """Computes ``jnp.linalg.svd``, with gradients at tied and zero values and for full matrices.

    Ties are treated as in ``eigh``, and the polar factor ``U @ Vh`` counts as a subspace. The
    extra columns of a full ``U`` (or rows of ``Vh``) are tied with each other, and in forward
    mode they do not rotate among themselves.

    Args:
        a: Shape ``[..., m, n]``. Low-precision floats are decomposed in float32.
        full_matrices: Whether ``U`` and ``Vh`` are square.
        compute_uv: If false, only the singular values are returned.
        hermitian: Whether to decompose ``(a + aᴴ) / 2``, through its eigenvalues.
        subset_by_index: The range of singular values to keep. It needs ``full_matrices=False``.

    Returns:
        ``(U, S, Vh)`` with ``S`` descending, or only ``S``.

    Raises:
        ValueError: If ``a`` has the wrong shape, or a subset of full matrices is requested.

    Examples:
        >>> def polar(a):
        ...     u, _, vh = ops.svd(a)
        ...     return (u @ vh)[0, 1]
        >>> print(jax.grad(polar)(jnp.eye(2))[0])
        [0.  0.5]
    """
    a = as_matrices(a, square=hermitian)
    if compute_uv and full_matrices and subset_by_index not in (None, (0, min(a.shape[-2:]))):
        raise ValueError(f"subset_by_index is {subset_by_index}. It needs full_matrices=False.")

    def run(matrix: jax.Array) -> PyTree:
        matrix = hermitian_part(matrix) if hermitian else matrix
        if not compute_uv:
            return jnp.linalg.svd(matrix, compute_uv=False, hermitian=hermitian)
        return _svd(matrix, full_matrices, hermitian, float(jnp.finfo(a.dtype).eps))

    results = call_on_full_matrices(run, upcast(a))
    subset = slice(*subset_by_index or [None])
    if not compute_uv:
        return results[..., subset].astype(a.real.dtype)
    u, s, vh = results
    if not full_matrices:
        u, s, vh = u[..., subset], s[..., subset], vh[..., subset, :]
    return SVDResult(u.astype(a.dtype), s.astype(a.real.dtype), vh.astype(a.dtype))


@partial(jax.custom_jvp, nondiff_argnums=(1, 2, 3))
def _svd(
    a: jax.Array, full_matrices: bool, hermitian: bool, epsilon: float
) -> tuple[jax.Array, ...]:
    return tuple(jnp.linalg.svd(a, full_matrices, hermitian=hermitian))


@_svd.defjvp
def _svd_jvp(
    full_matrices: bool,
    hermitian: bool,
    epsilon: float,
    primals: tuple[jax.Array],
    tangents: tuple[jax.Array],
) -> tuple[tuple[jax.Array, ...], tuple[jax.Array, ...]]:
    u, s, vh = _svd(*primals, full_matrices, hermitian, epsilon)
    (da,) = tangents
    is_tall = da.shape[-2] >= da.shape[-1]
    maps = partial(_push_forward, is_tall), partial(_pull_back, is_tall, epsilon)
    if is_tall:
        du, ds, dv = linear_map(*maps, [u, s, adjoint(vh)], [da])
    else:  # The adjoint is tall, and has U and V swapped.
        dv, ds, du = linear_map(*maps, [adjoint(vh), s, u], [adjoint(da)])
    return (u, s, vh), (du, ds, adjoint(dv))


def _push_forward(
    phase_to_u: bool, residuals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> list[jax.Array]:
    """Returns the tangents of ``U``, ``s`` and ``V``, for a tall or square matrix.

    As in JAX, a complex pair's change of phase goes wholly to the caller's left vector, which is
    in ``U`` if ``phase_to_u`` is set and in ``V`` otherwise.
    """
    (full_u, s, v), (da,) = residuals, tangents
    u, u_perp = jnp.split(full_u, [s.shape[-1]], -1)
    da_v = matmul(da, v)
    projected = matmul(adjoint(u), da_v)
    hermitian = hermitian_part(projected)
    rows, columns = s[..., None], s[..., None, :]
    common = divide_tangent_by_gap(jnp.where(diagonal_mask(v), 0, hermitian), columns - rows)
    opposite = divide_tangent_by_gap(skew_hermitian_part(projected), columns + rows)
    common = jnp.where(diagonal_mask(v), opposite if phase_to_u else -opposite, common)
    du = matmul(u, common + opposite)
    if u_perp.shape[-1]:
        outward = divide_tangent_by_gap(matmul(adjoint(u_perp), da_v), columns)
        du = jnp.concatenate((du + matmul(u_perp, outward), -matmul(u, adjoint(outward))), -1)
    elif u.shape[-2] != u.shape[-1]:
        du += divide_tangent_by_gap(da_v - matmul(u, projected), columns)
    return [du, diagonal(hermitian).real, matmul(v, common - opposite)]


def _pull_back(
    phase_to_u: bool,
    epsilon: float,
    residuals: Sequence[jax.Array],
    cotangents: Sequence[jax.Array | None],
) -> list[jax.Array]:
    """Transposes ``_push_forward``. The cotangent of an unused output is ``None``."""
    (full_u, s, v), (full_u_ct, s_ct, v_ct) = residuals, cotangents
    u, u_perp = jnp.split(full_u, [s.shape[-1]], -1)
    s_term = jnp.zeros_like(v) if s_ct is None else from_diagonal(s_ct.astype(v.dtype))
    if full_u_ct is None and v_ct is None:
        return [matmul(u, s_term, adjoint(v)).conj()]

    # JAX's complex cotangents are conjugated gradients.
    full_u_ct = jnp.zeros_like(full_u) if full_u_ct is None else full_u_ct.conj()
    v_ct = jnp.zeros_like(v) if v_ct is None else v_ct.conj()
    u_ct, u_perp_ct = jnp.split(full_u_ct, [s.shape[-1]], -1)
    u_overlap, v_overlap = matmul(adjoint(u), u_ct), matmul(adjoint(v), v_ct)
    spectrum = Spectrum(s, s_ct, max_abs_per_column(u_ct) + max_abs_per_column(v_ct))
    divide_by_gap = partial(divide_cotangent_by_gap, b=spectrum.as_columns(), epsilon=epsilon)

    u_skew, v_skew = skew_hermitian_part(u_overlap), skew_hermitian_part(v_overlap)
    common = divide_by_gap(u_skew + v_skew, spectrum.as_rows())
    opposite = divide_by_gap(
        jnp.where(diagonal_mask(v), 2 * (u_skew if phase_to_u else -v_skew), u_skew - v_skew),
        spectrum.scale(-1).as_rows(),
    )
    if not jnp.iscomplexobj(v):  # A real pair has no phase.
        opposite = jnp.where(diagonal_mask(v), 0, opposite)
    da_v_ct = matmul(u, jnp.where(diagonal_mask(v), s_term, common) + opposite)

    if u_perp.shape[-1]:
        perp_norm = max_abs_per_column(u_perp_ct)
        zeros = jnp.zeros_like(perp_norm)
        null_spectrum = Spectrum(zeros, None if s_ct is None else zeros, perp_norm)
        outward = matmul(adjoint(u_perp), u_ct) - matmul(adjoint(u_perp_ct), u)
        da_v_ct += matmul(u_perp, divide_by_gap(outward, null_spectrum.as_rows()))
        da_v_ct += _nan_if_basis_matters(u_perp, u_perp_ct, perp_norm, epsilon)
    elif u.shape[-2] != u.shape[-1]:
        da_v_ct += divide_by_gap(u_ct - matmul(u, u_overlap), spectrum.scale(0).as_columns())
    return [matmul(da_v_ct, adjoint(v)).conj()]


def _nan_if_basis_matters(
    u_perp: jax.Array, u_perp_ct: jax.Array, perp_norm: jax.Array, epsilon: float
) -> jax.Array:
    """Returns NaN if the loss depends on the arbitrary choice of basis in ``u_perp``, else 0."""
    overlap = matmul(adjoint(u_perp), u_perp_ct)
    spectrum = Spectrum(jnp.zeros_like(perp_norm), None, perp_norm)
    skew = jnp.where(diagonal_mask(overlap), 0, overlap - adjoint(overlap))
    quotient = divide_cotangent_by_gap(skew, spectrum.as_rows(), spectrum.as_columns(), epsilon)
    return quotient.sum((-2, -1), keepdims=True)

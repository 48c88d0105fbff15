"""``svd``.

Its derivative is that of the Hermitian matrix ``[[0, A], [Aᴴ, 0]]``, whose eigenvalues are
``s``, ``-s`` and a zero for each surplus row. So there are three kinds of gap: ``s[j] - s[i]``
turns U and V together, ``s[j] + s[i]`` turns them apart, and ``s[j]`` tilts U out of its
span. No value is ever squared, so small ones do not underflow.
"""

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


class SVDResult(NamedTuple):
    U: jax.Array
    S: jax.Array
    Vh: jax.Array


@partial(jax.jit, static_argnames=("full_matrices", "compute_uv", "hermitian", "subset_by_index"))
def svd(
    a: ArrayLike,
    full_matrices: bool = True,
    compute_uv: bool = True,
    hermitian: bool = False,
    subset_by_index: tuple[int, int] | None = None,
) -> Any:
    """``jnp.linalg.svd``, with gradients at tied and zero values, and for full matrices.

    Ties are as in ``eigh``; the polar factor ``U @ Vh`` counts as a subspace. The surplus
    columns of a full ``U`` (or rows of ``Vh``) are tied with each other, and in forward
    mode they do not turn among themselves.

    Args:
        a: ``[..., m, n]``. Narrow floats are decomposed in float32.
        full_matrices: Make ``U`` and ``Vh`` square.
        compute_uv: If false, return only the values.
        hermitian: Decompose ``(a + aᴴ) / 2``, by its eigenvalues.
        subset_by_index: The range of values to keep. It needs ``full_matrices=False``.

    Returns:
        ``(U, S, Vh)`` with ``S`` descending, or only ``S``.

    Examples:
        >>> def polar(a):
        ...     u, _, vh = ops.svd(a)
        ...     return (u @ vh)[0, 1]
        >>> print(jax.grad(polar)(jnp.eye(2))[0])
        [0.  0.5]
    """
    a = m.as_matrices(a, square=hermitian)
    if compute_uv and full_matrices and subset_by_index not in (None, (0, min(a.shape[-2:]))):
        raise ValueError(f"subset_by_index is {subset_by_index}. It needs full_matrices=False.")

    def run(whole: jax.Array) -> Any:
        whole = m.hermitian_part(whole) if hermitian else whole
        if not compute_uv:
            return jnp.linalg.svd(whole, compute_uv=False, hermitian=hermitian)
        return _svd(whole, full_matrices, hermitian, float(jnp.finfo(a.dtype).eps))

    results, kept = m.on_whole_matrices(run, upcast(a)), slice(*subset_by_index or [None])
    if not compute_uv:
        return results[..., kept].astype(a.real.dtype)
    u, s, vh = results
    if not full_matrices:
        u, s, vh = u[..., kept], s[..., kept], vh[..., kept, :]
    return SVDResult(u.astype(a.dtype), s.astype(a.real.dtype), vh.astype(a.dtype))


@partial(jax.custom_jvp, nondiff_argnums=(1, 2, 3))
def _svd(a: jax.Array, full: bool, hermitian: bool, epsilon: float) -> tuple[jax.Array, ...]:
    return tuple(jnp.linalg.svd(a, full, hermitian=hermitian))


@_svd.defjvp
def _svd_jvp(full: bool, hermitian: bool, epsilon: float, primals: Any, tangents: Any) -> Any:
    u, s, vh = _svd(*primals, full, hermitian, epsilon)
    (da,) = tangents
    tall = da.shape[-2] >= da.shape[-1]
    of_tall = partial(linear_map, partial(_forward, tall), partial(_backward, tall, epsilon))
    if tall:
        du, ds, dv = of_tall([u, s, m.adjoint(vh)], [da])
    else:
        dv, ds, du = of_tall([m.adjoint(vh), s, u], [m.adjoint(da)])
    return (u, s, vh), (du, ds, m.adjoint(dv))


def _forward(
    phase_to_u: bool, known: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> list[jax.Array]:
    all_of_u, s, v = known
    u, surplus = jnp.split(all_of_u, [s.shape[-1]], -1)
    moved = m.product(*tangents, v)
    coupling = m.product(m.adjoint(u), moved)
    stretch = m.hermitian_part(coupling)
    rows, columns = s[..., None], s[..., None, :]
    together = turn_rate(jnp.where(m.is_diagonal(v), 0, stretch), columns - rows)
    apart = turn_rate((coupling - m.adjoint(coupling)) / 2, columns + rows)
    # As in JAX, a complex pair's change of phase goes wholly to the left vector.
    together = jnp.where(m.is_diagonal(v), apart if phase_to_u else -apart, together)
    du = m.product(u, together + apart)
    if surplus.shape[-1]:
        tilt = turn_rate(m.product(m.adjoint(surplus), moved), columns)
        parts = du + m.product(surplus, tilt), -m.product(u, m.adjoint(tilt))
        du = jnp.concatenate(parts, -1)
    elif u.shape[-2] != u.shape[-1]:
        du += turn_rate(moved - m.product(u, coupling), columns)
    return [du, m.diagonal(stretch).real, m.product(v, together - apart)]


def _backward(
    phase_to_u: bool, epsilon: float, known: Sequence[jax.Array], cotangents: Any
) -> list[jax.Array]:
    (all_of_u, s, v), (by_all_of_u, by_s, by_v) = known, cotangents
    u, surplus = jnp.split(all_of_u, [s.shape[-1]], -1)
    stretch = jnp.zeros_like(v) if by_s is None else m.from_diagonal(by_s.astype(v.dtype))
    if by_all_of_u is None and by_v is None:
        return [m.product(u, stretch, m.adjoint(v)).conj()]

    # JAX's complex cotangents are conjugated gradients.
    by_all_of_u = jnp.zeros_like(all_of_u) if by_all_of_u is None else by_all_of_u.conj()
    by_v = jnp.zeros_like(v) if by_v is None else by_v.conj()
    by_u, by_surplus = jnp.split(by_all_of_u, [s.shape[-1]], -1)
    on_u, on_v = m.product(m.adjoint(u), by_u), m.product(m.adjoint(v), by_v)
    side = Side(s, by_s, largest_by_column(by_u) + largest_by_column(by_v))
    over_gap = partial(torque_over_gap, b=side.as_columns(), epsilon=epsilon)

    torque_u, torque_v = ((on - m.adjoint(on)) / 2 for on in (on_u, on_v))
    together = over_gap(torque_u + torque_v, side.as_rows())
    twist = jnp.where(
        m.is_diagonal(v), 2 * (torque_u if phase_to_u else -torque_v), torque_u - torque_v
    )
    apart = over_gap(twist, side.scaled(-1).as_rows())
    if not jnp.iscomplexobj(v):  # a real pair has no phase
        apart = jnp.where(m.is_diagonal(v), 0, apart)
    moved = m.product(u, jnp.where(m.is_diagonal(v), stretch, together) + apart)

    if surplus.shape[-1]:
        pull = largest_by_column(by_surplus)
        zero = jnp.zeros_like(pull)
        nulls = Side(zero, None if by_s is None else zero, pull)
        torque = m.product(m.adjoint(surplus), by_u) - m.product(m.adjoint(by_surplus), u)
        moved += m.product(surplus, over_gap(torque, nulls.as_rows()))
        moved += _nan_if_basis_matters(surplus, by_surplus, pull, epsilon)
    elif u.shape[-2] != u.shape[-1]:
        moved += over_gap(by_u - m.product(u, on_u), side.scaled(0).as_columns())
    return [m.product(moved, m.adjoint(v)).conj()]


def _nan_if_basis_matters(
    surplus: jax.Array, by_surplus: jax.Array, pull: jax.Array, epsilon: float
) -> jax.Array:
    """The surplus columns are an arbitrary basis, so a loss must not tell them apart."""
    overlap = m.product(m.adjoint(surplus), by_surplus)
    nulls = Side(jnp.zeros_like(pull), None, pull)
    torque = jnp.where(m.is_diagonal(overlap), 0, overlap - m.adjoint(overlap))
    turn = torque_over_gap(torque, nulls.as_rows(), nulls.as_columns(), epsilon)
    return turn.sum((-2, -1), keepdims=True)

"""``matrix_function``, differentiated by the Daleckii-Krein formula."""

from collections.abc import Callable
from itertools import compress

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from flax_xla_ops._core.dtypes import is_low_precision, upcast
from flax_xla_ops._core.primitives.rules import jvp_wrt
from flax_xla_ops._core.scalar_function import ScalarFunction
from flax_xla_ops._core.types import PyTree
from flax_xla_ops.ops._linalg.eigh import eigh
from flax_xla_ops.ops._linalg.matrices import (
    adjoint,
    as_matrices,
    call_on_full_matrices,
    from_diagonal,
    hermitian_part,
    matmul,
)


def matrix_function(a: ArrayLike, f: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """Computes ``V f(w) Vᴴ`` from the eigenvalues ``w`` and vectors ``V`` of ``(a + aᴴ) / 2``.

    Its first derivative is exact at tied eigenvalues, in forward and reverse mode. Second
    derivatives need distinct eigenvalues.

    Args:
        a: Shape ``[..., n, n]``. Low-precision floats are decomposed in float32.
        f: A differentiable function of one real scalar. It may return a complex one, and
            values that it closes over get gradients.

    Returns:
        An array shaped like ``a``.

    Raises:
        ValueError: If ``a`` is not square.
        TypeError: If ``f`` does not return one scalar.

    Examples:
        >>> root = lambda a: ops.matrix_function(a, jnp.sqrt)[0, 1]
        >>> print(jax.grad(root)(jnp.eye(2))[0])
        [0.   0.25]
    """

    def run(a: jax.Array) -> jax.Array:
        traced = ScalarFunction.trace(f, upcast(jnp.zeros_like(a, shape=())).real)
        if [result.shape for result in traced.out_avals] != [()]:
            raise TypeError(f"f returns {traced.out_avals}. It must map a scalar to a scalar.")
        return _matrix_function(a, traced)

    return call_on_full_matrices(run, as_matrices(a, square=True))


@jax.jit
def _matrix_function(a: jax.Array, f: ScalarFunction) -> jax.Array:
    result = _apply_to_eigenvalues(hermitian_part(upcast(a)), f)
    return result.astype(a.dtype) if is_low_precision(a.dtype) and jnp.isrealobj(result) else result


@jax.custom_jvp
def _apply_to_eigenvalues(a: jax.Array, f: ScalarFunction) -> jax.Array:
    w, v = eigh(a)
    return _reconstruct(v, f(w)[0])


def _apply_to_eigenvalues_jvp(
    primals: tuple[jax.Array, ScalarFunction], tangents: PyTree
) -> tuple[jax.Array, jax.Array]:
    (a, f), (da, df) = primals, tangents
    w, v = eigh(a)
    projected: PyTree = 0
    if not isinstance(da, SymbolicZero):
        projected += _divided_differences(lambda x: f(x)[0], w) * matmul(adjoint(v), da, v)
    is_nonzero = [not isinstance(tangent, SymbolicZero) for tangent in df.closed_over]
    if any(is_nonzero):

        def values_from_closure(*closed_over: jax.Array) -> jax.Array:
            return ScalarFunction(list(closed_over), f.jaxpr)(w)[0]

        nonzero_tangents = list(compress(df.closed_over, is_nonzero))
        _, values_tangent = jvp_wrt(
            values_from_closure, f.closed_over, is_nonzero, nonzero_tangents
        )
        projected += from_diagonal(values_tangent)
    return _reconstruct(v, f(w)[0]), matmul(v, projected, adjoint(v))


_apply_to_eigenvalues.defjvp(_apply_to_eigenvalues_jvp, symbolic_zeros=True)


def _reconstruct(v: jax.Array, values: jax.Array) -> jax.Array:
    return matmul(v * values[..., None, :], adjoint(v))


def _divided_differences(f: Callable[[jax.Array], jax.Array], w: jax.Array) -> jax.Array:
    """Returns ``(f(w[i]) - f(w[j])) / (w[i] - w[j])``, accurately however close the two are.

    That is the mean of ``f'`` between them. Where the difference would cancel, Simpson's
    rule gives it, but only if it agrees with the quotient to within the quotient's rounding.
    So a kink or a step between two close eigenvalues is never missed.
    """

    def value_and_slope(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jax.jvp(lambda x: f(x) * jnp.ones_like(x), (x,), (jnp.ones_like(x),))

    def all_pairs(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return x[..., :, None], x[..., None, :]

    epsilon = float(jnp.finfo(w.dtype).eps)
    (a, b), (f_a, f_b), (slope_a, slope_b) = map(all_pairs, (w, *value_and_slope(w)))
    gap, difference = a - b, f_a - f_b
    simpson = (slope_a + 4 * value_and_slope(a / 2 + b / 2)[1] + slope_b) / 6

    magnitude = abs(f_a) + abs(f_b)
    spectral_norm = abs(w).max(-1, keepdims=True, initial=0)[..., None]
    rounding_error = 4 * epsilon * (magnitude + spectral_norm * abs(simpson))
    matches_quotient = abs(simpson * gap - difference) <= rounding_error
    curvature_limit = epsilon**0.5 * (magnitude + 100 * abs(simpson * gap))
    is_nearly_linear = abs((slope_a - slope_b) * gap) <= curvature_limit
    use_simpson = (gap == 0) | matches_quotient & is_nearly_linear & jnp.isfinite(simpson)
    return jnp.where(use_simpson, simpson, difference / jnp.where(use_simpson, 1, gap))

"""``matrix_function``."""

from collections.abc import Callable
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from flax_xla_ops._core.dtypes import is_low_precision, upcast
from flax_xla_ops._core.primitives.rules import jvp_wrt
from flax_xla_ops._core.scalar_function import ScalarFunction
from flax_xla_ops.ops._linalg import matrices as m
from flax_xla_ops.ops._linalg.eigh import eigh


def matrix_function(a: ArrayLike, f: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """``V f(w) Vᴴ``, for the eigenvalues ``w`` and vectors ``V`` of ``(a + aᴴ) / 2``.

    Its first derivative is exact at tied eigenvalues, in both modes. Second derivatives
    need distinct ones.

    Args:
        a: ``[..., n, n]``. Narrow floats are decomposed in float32.
        f: A differentiable function of one real scalar. It may return a complex one, and
            values that it closes over get gradients.

    Examples:
        >>> root = lambda a: ops.matrix_function(a, jnp.sqrt)[0, 1]
        >>> print(jax.grad(root)(jnp.eye(2))[0])
        [0.   0.25]
    """

    def run(a: jax.Array) -> jax.Array:
        traced = ScalarFunction.trace(f, upcast(jnp.zeros_like(a, shape=())).real)
        if [result.shape for result in traced.result_types] != [()]:
            raise TypeError(f"f returns {traced.result_types}. It must map a scalar to a scalar.")
        return _matrix_function(a, traced)

    return m.on_whole_matrices(run, m.as_matrices(a, square=True))


@jax.jit
def _matrix_function(a: jax.Array, f: ScalarFunction) -> jax.Array:
    result = _apply(m.hermitian_part(upcast(a)), f)
    return result.astype(a.dtype) if is_low_precision(a.dtype) and jnp.isrealobj(result) else result


@jax.custom_jvp
def _apply(a: jax.Array, f: ScalarFunction) -> jax.Array:
    w, v = eigh(a)
    return _assembled(v, f(w)[0])


def _apply_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (a, f), (da, df) = primals, tangents
    w, v = eigh(a)
    inner: Any = 0
    if not isinstance(da, SymbolicZero):
        inner += _divided_differences(lambda x: f(x)[0], w) * m.product(m.adjoint(v), da, v)
    moving = [not isinstance(tangent, SymbolicZero) for tangent in df.closed_over]
    if any(moving):

        def by_closure(*values: Any) -> jax.Array:
            return ScalarFunction(list(values), f.jaxpr)(w)[0]

        given = list(compress(df.closed_over, moving))
        inner += m.from_diagonal(jvp_wrt(by_closure, f.closed_over, moving, given)[1])
    return _assembled(v, f(w)[0]), m.product(v, inner, m.adjoint(v))


_apply.defjvp(_apply_jvp, symbolic_zeros=True)


def _assembled(v: jax.Array, values: jax.Array) -> jax.Array:
    return m.product(v * values[..., None, :], m.adjoint(v))


def _divided_differences(f: Callable[[jax.Array], jax.Array], w: jax.Array) -> jax.Array:
    """``(f(w[i]) - f(w[j])) / (w[i] - w[j])``, accurate however close the two are.

    That is the mean of ``f'`` between them. Where the difference would cancel, Simpson's
    rule gives it, but only if it agrees with the quotient to within the quotient's rounding.
    So a kink or a step between two close eigenvalues is never missed.
    """

    def with_slope(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jax.jvp(lambda x: f(x) * jnp.ones_like(x), (x,), (jnp.ones_like(x),))

    def pairs(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return x[..., :, None], x[..., None, :]

    epsilon = float(jnp.finfo(w.dtype).eps)
    (a, b), (at_a, at_b), (slope_a, slope_b) = map(pairs, (w, *with_slope(w)))
    gap, rise = a - b, at_a - at_b
    simpson = (slope_a + 4 * with_slope(a / 2 + b / 2)[1] + slope_b) / 6

    height = abs(at_a) + abs(at_b)
    largest = abs(w).max(-1, keepdims=True, initial=0)[..., None]
    agrees = abs(simpson * gap - rise) <= 4 * epsilon * (height + largest * abs(simpson))
    straight = abs((slope_a - slope_b) * gap) <= epsilon**0.5 * (height + 100 * abs(simpson * gap))
    close = (gap == 0) | agrees & straight & jnp.isfinite(simpson)
    return jnp.where(close, simpson, rise / jnp.where(close, 1, gap))

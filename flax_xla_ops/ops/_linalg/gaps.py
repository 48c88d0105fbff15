"""Division by the gaps between eigenvalues, some of which may be zero.

In forward mode, eigenvectors ``i`` and ``j`` rotate into each other at the rate
``(Vᴴ dA V)[i, j] / (w[j] - w[i])``. In reverse mode the numerator is the cotangent of that
rotation: the skew-Hermitian part of ``Vᴴ V̄``, where ``V̄`` is the cotangent of ``V``.
There are three cases at a tie:

- The loss uses neither vector, or it uses no eigenvalues and the rotation leaves it unchanged
  (it depends only on the vectors' subspace). The pair adds nothing to the gradient.
- The rotation changes the loss, which therefore has no derivative.
- The loss also uses the eigenvalues. The quotient is 0/0, with a limit that the cotangents do
  not determine. For ``V f(w) Vᵀ`` it is ``f'``.

The last two give NaN.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

# Bounds on rounding errors, in units of the dtype's epsilon.
_TIE_TOLERANCE = 4
_LARGEST_GAP_FROM_ROUNDING = 32
_NUMERATOR_NOISE = 16


class Spectrum(NamedTuple):
    """Eigenvalues, and how the loss depends on them and on their vectors.

    Attributes:
        values: The eigenvalues.
        values_cotangent: Their cotangent, or ``None`` if the loss does not use them.
        vectors_cotangent_norm: The largest magnitude in the cotangent of each one's vector.
    """

    values: jax.Array
    values_cotangent: jax.Array | None
    vectors_cotangent_norm: jax.Array

    def as_rows(self) -> "Spectrum":
        """Returns it with one eigenvalue for each row of a matrix."""
        return jax.tree.map(lambda x: x[..., :, None], self)

    def as_columns(self) -> "Spectrum":
        """Returns it with one eigenvalue for each column of a matrix."""
        return jax.tree.map(lambda x: x[..., None, :], self)

    def scale(self, factor: int) -> "Spectrum":
        """Returns it with the eigenvalues multiplied by ``factor``, which is -1 or 0."""
        values, cotangent = jax.tree.map(lambda x: factor * x, self[:2])
        return Spectrum(values, cotangent, self.vectors_cotangent_norm)


def divide_tangent_by_gap(numerator: jax.Array, gap: jax.Array) -> jax.Array:
    """Returns ``numerator / gap``. At a tie it is NaN, unless the numerator is zero too."""
    is_tied = gap == 0
    quotient = numerator / jnp.where(is_tied, 1, gap)
    return quotient * jnp.where(is_tied & (numerator != 0), jnp.nan, 1)


def divide_cotangent_by_gap(
    numerator: jax.Array, a: Spectrum, b: Spectrum, epsilon: float
) -> jax.Array:
    """Returns ``numerator / (b.values - a.values)``, with 0 or NaN at each tie.

    Args:
        numerator: The cotangent of the rotation between each pair of vectors.
        a: The first member of each pair. Its arrays broadcast against ``numerator``.
        b: The second member of each pair.
        epsilon: The machine epsilon of the caller's dtype, in which the cotangents were computed.
    """
    gap, value_epsilon = b.values - a.values, float(jnp.finfo(a.values.dtype).eps)
    magnitude = jnp.maximum(abs(a.values), abs(b.values))
    spectral_norm = magnitude.max((-2, -1), keepdims=True, initial=0)
    is_tied = abs(gap) <= _TIE_TOLERANCE * value_epsilon * magnitude
    cotangent_norm = a.vectors_cotangent_norm + b.vectors_cotangent_norm
    noise = _NUMERATOR_NOISE * epsilon * cotangent_norm
    is_noise = abs(numerator) <= noise

    if a.values_cotangent is None or b.values_cotangent is None:
        is_determined = abs(numerator) <= epsilon**0.5 * cotangent_norm
        # Drop noise that a small gap would magnify, but keep its derivative.
        is_magnified = is_noise & (abs(gap) <= value_epsilon**0.5 * spectral_norm)
        numerator -= lax.stop_gradient(jnp.where(is_magnified, numerator, 0))
    else:
        slope = jnp.maximum(abs(a.values_cotangent), abs(b.values_cotangent))
        is_symmetric = abs(a.values_cotangent - b.values_cotangent) <= epsilon**0.5 * slope
        is_determined = (cotangent_norm == 0) & is_symmetric
        # A gap that rounding could have opened is a tie, if noise would dominate the quotient.
        is_swamped = is_noise & (noise > abs(gap) * slope)
        is_tied |= is_swamped & (
            abs(gap) <= _LARGEST_GAP_FROM_ROUNDING * value_epsilon * spectral_norm
        )
    quotient = numerator / jnp.where(is_tied, 1, gap)
    return jnp.where(is_tied, jnp.where(is_determined, 0, jnp.nan), quotient)

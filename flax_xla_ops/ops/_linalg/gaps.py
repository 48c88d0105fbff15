"""Dividing by the gaps between eigenvalues, when some of them are zero.

Vectors ``i`` and ``j`` turn into each other at the rate ``coupling / (w[j] - w[i])``.
Backwards the numerator is the *torque*: how much the loss changes as they turn. At a tie:

- If the loss uses neither vector, or uses no values and has no torque (it sees only their
  subspace), the pair adds nothing to the gradient.
- If it has torque, it has no derivative.
- If it uses the values too, the quotient is 0/0 with a limit that the cotangents do not
  determine. For ``V f(w) Vᵀ`` it is ``f'``.

The last two give NaN.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

# Rounding errors, in units of the dtype's epsilon.
_TIED = 4
_SPLIT_BY_ROUNDING = 32
_TORQUE_NOISE = 16


class Side(NamedTuple):
    """One member of each pair. Its arrays broadcast against the matrix of pairs."""

    value: jax.Array
    value_cotangent: jax.Array | None
    """``None`` if the loss does not use the values."""
    vector_cotangent: jax.Array
    """Its largest entry."""

    def as_rows(self) -> "Side":
        return jax.tree.map(lambda x: x[..., :, None], self)

    def as_columns(self) -> "Side":
        return jax.tree.map(lambda x: x[..., None, :], self)

    def scaled(self, factor: int) -> "Side":
        """The side whose values are ``factor`` times these, for -1 or 0."""
        value, cotangent = jax.tree.map(lambda x: factor * x, self[:2])
        return Side(value, cotangent, self.vector_cotangent)


def turn_rate(coupling: jax.Array, gap: jax.Array) -> jax.Array:
    """Forward mode. At a tie it is NaN, unless the direction leaves the pair uncoupled."""
    tied = gap == 0
    rate = coupling / jnp.where(tied, 1, gap)
    return rate * jnp.where(tied & (coupling != 0), jnp.nan, 1)


def torque_over_gap(torque: jax.Array, a: Side, b: Side, epsilon: float) -> jax.Array:
    """Reverse mode: ``torque / (b.value - a.value)``. ``epsilon`` is the cotangents' own."""
    gap, rounding = b.value - a.value, float(jnp.finfo(a.value.dtype).eps)
    size = jnp.maximum(abs(a.value), abs(b.value))
    largest = size.max((-2, -1), keepdims=True, initial=0)
    tied = abs(gap) <= _TIED * rounding * size
    pull = a.vector_cotangent + b.vector_cotangent
    noise = _TORQUE_NOISE * epsilon * pull
    is_noise = abs(torque) <= noise

    if a.value_cotangent is None or b.value_cotangent is None:
        determined = abs(torque) <= epsilon**0.5 * pull
        # Drop noise that a small gap would magnify, but keep its derivative.
        magnified = is_noise & (abs(gap) <= rounding**0.5 * largest)
        torque -= lax.stop_gradient(jnp.where(magnified, torque, 0))
    else:
        slope = jnp.maximum(abs(a.value_cotangent), abs(b.value_cotangent))
        symmetric = abs(a.value_cotangent - b.value_cotangent) <= epsilon**0.5 * slope
        determined = (pull == 0) & symmetric
        swamped = is_noise & (noise > abs(gap) * slope)
        tied |= swamped & (abs(gap) <= _SPLIT_BY_ROUNDING * rounding * largest)
    quotient = torque / jnp.where(tied, 1, gap)
    return jnp.where(tied, jnp.where(determined, 0, jnp.nan), quotient)


def largest_by_column(a: jax.Array) -> jax.Array:
    return abs(a).max(-2, initial=0)

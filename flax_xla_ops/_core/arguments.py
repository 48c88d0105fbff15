"""Validates static arguments, with errors that name the argument, its value and the fix.

``parse_*`` functions return the value in a canonical form; ``check_*`` functions only raise.
Their ``name`` is the argument's name, as the error should give it.
"""

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.typing import ArrayLike

IntPairs: TypeAlias = tuple[tuple[int, int], ...]
"""A ``(low, high)`` pair for each dimension."""

PerDim: TypeAlias = int | Sequence[int] | None
"""One integer for all spatial dimensions, or one for each. See ``parse_per_dim``."""

Padding: TypeAlias = str | int | Sequence[int | tuple[int, int]]
"""A name such as ``"SAME"``, or explicit amounts. See ``parse_padding``."""


def parse_int(name: str, value: Any, *, minimum: int = 1) -> int:
    """Returns ``value``, checked to be an integer of at least ``minimum``."""
    if not isinstance(value, int | np.integer) or value < minimum:
        raise ValueError(f"{name} is {value!r}. Pass an integer of at least {minimum}.")
    return int(value)


def parse_per_dim(name: str, value: Any, rank: int, *, minimum: int = 1) -> tuple[int, ...]:
    """Returns an integer of at least ``minimum`` for each of ``rank`` spatial dimensions.

    A single integer applies to every dimension, and ``None`` stands for ``minimum``.
    """
    if value is None:
        return (minimum,) * rank
    values = tuple(value) if np.iterable(value) else (value,) * rank
    if len(values) != rank or not all(
        isinstance(item, int | np.integer) and item >= minimum for item in values
    ):
        raise ValueError(f"{name} is {value!r}. Pass {rank} integers of at least {minimum}.")
    return tuple(map(int, values))


def parse_padding(padding: Any, rank: int, names: tuple[str, ...]) -> str | IntPairs:
    """Returns one of ``names``, or ``(low, high)`` for each of ``rank`` spatial dimensions.

    Names are case-insensitive. An integer in place of a pair pads both sides equally, and an
    integer in place of the whole sequence pads every dimension.
    """
    if isinstance(padding, str):
        if padding.upper() in names:
            return padding.upper()
    else:
        entries = padding if np.iterable(padding) else (padding,) * rank
        pairs = [entry if np.iterable(entry) else (entry, entry) for entry in entries]
        try:
            if len(pairs) == rank:
                return tuple((operator.index(low), operator.index(high)) for low, high in pairs)
        except (TypeError, ValueError):
            pass
    raise ValueError(
        f"padding is {padding!r}. Pass {', '.join(map(repr, names))}, an integer, or "
        f"{rank} (low, high) pairs of integers, one for each spatial dimension."
    )


def parse_dims(name: str, value: Any, rank: int) -> tuple[int, ...]:
    """Returns ``value``, checked as lax does to list distinct dimensions in ``range(rank)``."""
    valid = np.iterable(value) and all(isinstance(dim, int | np.integer) for dim in value)
    if not valid or len(set(value)) != len(value) or not all(0 <= dim < rank for dim in value):
        raise ValueError(
            f"{name} is {value!r}, but the array has rank {rank}. "
            f"Pass a list of distinct dimensions, each at least 0 and below {rank}."
        )
    return tuple(map(int, value))


def canonicalize_axes(
    x: ArrayLike, axis: int | Sequence[int], name: str = "axis"
) -> tuple[int, ...]:
    """Returns one or several NumPy-style axes of ``x`` as sorted, distinct and non-negative."""
    axes, rank = np.ravel(axis).tolist(), np.ndim(x)
    if not all(-rank <= dim < rank for dim in axes):
        raise ValueError(
            f"{name} is {axis}, but x has shape {np.shape(x)}. "
            f"Pass an axis from {-rank} to {rank - 1}."
        )
    return tuple(sorted({dim % rank for dim in axes}))


def check_divides(name: str, groups: int, what: str, count: int) -> None:
    """Checks that ``groups`` divides ``count``. ``what`` is a plural, such as "input features"."""
    if count % groups != 0:
        raise ValueError(
            f"{name} is {groups}, which does not divide the {count} {what}. "
            f"Pass a divisor of {count}."
        )


def to_hashable(value: Any) -> Any:
    """Converts nested lists and arrays to tuples, so that they can be static under ``jit``."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            "Windows, strides, dilations, paddings and axes must be constants, but one is the "
            f"traced value {value}. Pass Python integers, or list it in jit's static_argnames."
        )
    if isinstance(value, np.ndarray | jax.Array):
        value = value.tolist()
    if type(value) in (list, tuple, range):
        return tuple(map(to_hashable, value))
    if hasattr(value, "_make"):  # a named tuple keeps its type
        return value._make(map(to_hashable, value))
    return value

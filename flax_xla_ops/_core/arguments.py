"""Checks on static arguments, with errors that name the argument and the fix."""

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.typing import ArrayLike

IntPairs: TypeAlias = tuple[tuple[int, int], ...]
PerDim: TypeAlias = int | Sequence[int] | None
"""What ``parse_per_dim`` takes."""
Padding: TypeAlias = str | int | Sequence[int | tuple[int, int]]
"""What ``parse_padding`` takes."""


def to_hashable(value: Any) -> Any:
    """Turns nested lists and arrays into tuples, so that ``jit`` can hash them."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"Windows, strides, dilations, paddings and axes must be constants, but one is the "
            f"traced value {value}. Pass Python integers, or list it in jit's static_argnames."
        )
    if isinstance(value, np.ndarray | jax.Array):
        value = value.tolist()
    if type(value) in (list, tuple, range):
        return tuple(map(to_hashable, value))
    if hasattr(value, "_make"):
        return value._make(map(to_hashable, value))
    return value


def parse_int(name: str, value: Any, *, least: int = 1) -> int:
    """Returns ``value``, checked to be an integer of at least ``least``."""
    if not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} is {value!r}. Pass an integer of at least {least}.")
    return int(value)


def parse_per_dim(name: str, value: Any, rank: int, *, least: int = 1) -> tuple[int, ...]:
    """Returns one integer for each spatial axis; ``None`` stands for ``least``."""
    if value is None:
        return (least,) * rank
    values = tuple(value) if np.iterable(value) else (value,) * rank
    if len(values) != rank or not all(
        isinstance(item, int | np.integer) and item >= least for item in values
    ):
        raise ValueError(
            f"{name} is {value!r}. Pass {rank} integers of at least {least}, "
            "one for each dimension of the window."
        )
    return tuple(map(int, values))


def parse_dims(name: str, value: Any, rank: int) -> tuple[int, ...]:
    """Returns ``value``, checked to name distinct dimensions of an array of ``rank``."""
    valid = np.iterable(value) and all(isinstance(dim, int | np.integer) for dim in value)
    if not valid or len(set(value)) != len(value) or not all(0 <= dim < rank for dim in value):
        raise ValueError(
            f"{name} is {value!r}, but the array has rank {rank}. "
            f"Pass a list of distinct dimensions, each at least 0 and below {rank}."
        )
    return tuple(map(int, value))


def parse_padding(padding: Any, rank: int, names: tuple[str, ...]) -> str | IntPairs:
    """Returns one of ``names``, or ``(low, high)`` for each spatial axis."""
    if isinstance(padding, str):
        if padding.upper() in names:
            return padding.upper()
    else:
        entries = padding if np.iterable(padding) else (padding,) * rank
        pairs = [entry if np.iterable(entry) else (entry, entry) for entry in entries]
        try:
            if len(pairs) == rank:
                return tuple((operator.index(a), operator.index(b)) for a, b in pairs)
        except (TypeError, ValueError):
            pass
    raise ValueError(
        f"padding is {padding!r}. Pass {', '.join(map(repr, names))}, an integer, or "
        f"{rank} (low, high) pairs of integers, one for each spatial dimension."
    )


def check_divides(name: str, groups: int, what: str, count: int) -> None:
    if count % groups != 0:
        raise ValueError(
            f"{name} is {groups}, which does not divide the {count} {what}. "
            f"Pass a divisor of {count}."
        )


def canonicalize_axes(x: ArrayLike, axis: Any, name: str = "axis") -> tuple[int, ...]:
    """``axis``, which may be several, as positions in ``x``."""
    axes, rank = np.ravel(axis).tolist(), np.ndim(x)
    if not all(-rank <= dim < rank for dim in axes):
        raise ValueError(
            f"{name} is {axis}, but x has shape {np.shape(x)}. "
            f"Pass an axis from {-rank} to {rank - 1}."
        )
    return tuple(sorted({dim % rank for dim in axes}))

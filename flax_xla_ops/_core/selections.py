"""Working on the flagged items of a list, such as the arguments that have tangents."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax

Item = TypeVar("Item")


def chosen(items: Iterable[Item], flags: Iterable[bool]) -> list[Item]:
    return [item for item, flag in zip(items, flags, strict=True) if flag]


def replaced(items: Iterable[Any], flags: Iterable[bool], new: Iterable[Any]) -> list[Any]:
    """``items``, with the flagged ones replaced by ``new`` in turn. It undoes ``chosen``."""
    rest = iter(new)
    return [next(rest) if flag else item for item, flag in zip(items, flags, strict=True)]


def jvp_of_chosen(
    f: Callable[..., Any], primals: Sequence[Any], flags: Sequence[bool], tangents: Sequence[Any]
) -> Any:
    """``jax.jvp`` by the flagged arguments alone. ``tangents`` are theirs."""
    varied = chosen(primals, flags)
    return jax.jvp(lambda *some: f(*replaced(primals, flags, some)), varied, list(tangents))

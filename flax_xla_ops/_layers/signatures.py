"""Showing stock's signature on a method that passes its arguments on."""

import inspect
from collections.abc import Callable
from typing import Any

from flax_xla_ops.spmd.mapping import Function


def extending(stock: Callable[..., Any]) -> Callable[[Function], Function]:
    """Gives a method ``stock``'s parameters, then any keywords of its own."""

    def sign(method: Function) -> Function:
        theirs = inspect.signature(stock)
        own = inspect.signature(method).parameters.values()
        extra = [p for p in own if p.kind is p.KEYWORD_ONLY and p.name not in theirs.parameters]
        method.__signature__ = theirs.replace(  # type: ignore[attr-defined]
            parameters=[*theirs.parameters.values(), *extra]
        )
        return method

    return sign

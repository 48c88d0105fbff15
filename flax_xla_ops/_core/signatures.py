"""Showing stock's signature on a function that passes its arguments on."""

import inspect
from collections.abc import Callable
from typing import Any

from flax_xla_ops._core.types import Function


def extend_signature(stock: Callable[..., Any]) -> Callable[[Function], Function]:
    """Gives a function ``stock``'s parameters, then any keywords of its own."""

    def sign(function: Function) -> Function:
        theirs = inspect.signature(stock)
        own = inspect.signature(function).parameters.values()
        extra = [p for p in own if p.kind is p.KEYWORD_ONLY and p.name not in theirs.parameters]
        function.__signature__ = theirs.replace(  # type: ignore[attr-defined]
            parameters=[*theirs.parameters.values(), *extra]
        )
        return function

    return sign

"""Gives a wrapper the signature of the stock function that it passes its arguments to."""

import inspect
from collections.abc import Callable
from typing import Any

from flax_xla_ops._core.types import Function


def extend_signature(stock: Callable[..., Any]) -> Callable[[Function], Function]:
    """Returns a decorator that shows ``stock``'s parameters, then the wrapper's own keywords.

    It changes only what ``inspect.signature`` and ``help`` report.
    """

    def decorate(wrapper: Function) -> Function:
        signature = inspect.signature(stock)
        extra = [
            parameter
            for name, parameter in inspect.signature(wrapper).parameters.items()
            if parameter.kind is parameter.KEYWORD_ONLY and name not in signature.parameters
        ]
        wrapper.__signature__ = signature.replace(  # type: ignore[attr-defined]
            parameters=[*signature.parameters.values(), *extra]
        )
        return wrapper

    return decorate

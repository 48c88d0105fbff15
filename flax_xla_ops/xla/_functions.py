"""Adapts users' functions from TensorFlow's calling conventions to JAX's."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

from flax_xla_ops.xla._export import blaming

Function = Callable[..., Any]

_adapted: weakref.WeakKeyDictionary[Function, dict[Hashable, Function]] = (
    weakref.WeakKeyDictionary()
)


def adapted(name: str, function: Any, adapt: Function | None = None, *static: Hashable) -> Function:
    """``lambda *args: adapt(function, *static, *args)``, with errors blamed on ``name``.

    JAX caches what it compiles by the identity of a function, so one ``function`` gets one
    result for as long as it lives.
    """
    if not callable(function):
        raise TypeError(f"{name} is {function!r}. Pass a function.")
    reference = weakref.ref(function)

    def call(*args: Any) -> Any:
        alive: Any = reference()
        with blaming(name):
            return adapt(alive, *static, *args) if adapt else alive(*args)

    return _adapted.setdefault(function, {}).setdefault((name, adapt, static), call)


def as_list(result: Any) -> list[Any]:
    """A function may return one array or a sequence."""
    return list(result) if isinstance(result, list | tuple) else [result]

"""Adapts users' functions from TensorFlow's calling conventions to JAX's."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

from flax_xla_ops.xla._decorators import blaming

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
    try:
        reference, known = weakref.ref(function), _adapted.setdefault(function, {})
    except TypeError:  # it cannot be a key, so it is traced anew
        reference, known = (lambda: function), {}  # type: ignore[assignment]
    return known.setdefault((name, adapt, static), _calling(name, reference, adapt, static))


def _calling(name: str, reference: Function, adapt: Function | None, static: Any) -> Function:
    def call(*args: Any) -> Any:
        with blaming(name):
            return adapt(reference(), *static, *args) if adapt else reference()(*args)

    return call


def as_list(result: Any) -> list[Any]:
    """A function may return one array or a sequence."""
    return list(result) if isinstance(result, list | tuple) else [result]

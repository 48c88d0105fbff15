"""Adapting users' functions from TensorFlow's calling conventions to JAX's."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

from flax_xla_ops.xla._arguments.errors import prefix_errors

_wrappers: weakref.WeakKeyDictionary[Callable[..., Any], dict[Hashable, Callable[..., Any]]] = (
    weakref.WeakKeyDictionary()
)


def wrap_function(
    name: str,
    function: Callable[..., Any],
    adapter: Callable[..., Any] | None = None,
    *static_args: Hashable,
) -> Callable[..., Any]:
    """Returns a wrapper that calls ``function``, and puts ``name`` before its errors.

    With an ``adapter``, the wrapper calls ``adapter(function, *static_args, *args)`` instead.

    JAX caches what it compiles by the identity of a function, so ``function`` gets the same
    wrapper for as long as it lives. The wrapper does not keep it alive.
    """
    if not callable(function):
        raise TypeError(f"{name} is {function!r}. Pass a function.")
    get_function: Callable[[], Any]
    try:
        get_function, cache = weakref.ref(function), _wrappers.setdefault(function, {})
    except TypeError:  # it cannot be a weak key, so JAX traces it on every call
        get_function, cache = (lambda: function), {}
    wrapper = _make_wrapper(name, get_function, adapter, static_args)
    return cache.setdefault((name, adapter, static_args), wrapper)


def _make_wrapper(
    name: str,
    get_function: Callable[[], Any],
    adapter: Callable[..., Any] | None,
    static_args: tuple[Hashable, ...],
) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        with prefix_errors(name):
            function = get_function()
            return adapter(function, *static_args, *args) if adapter else function(*args)

    return call

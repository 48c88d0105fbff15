"""Making a call again on other arrays, for reports and checks."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

_LIBRARIES = ("flax_xla_ops", "flax", "jax", "keras", "optax")


class Replay:
    """A call, split into its arrays and the rest, to be made again on other arrays."""

    def __init__(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> None:
        if not callable(fn):
            raise TypeError(f"fn is {fn!r}. Pass the function itself, then its arguments.")
        self.parts = {"fn": fn, "args": args, "kwargs": kwargs}
        self.arrays: list[Any] = []
        self.paths: list[tuple[Any, ...]] = []

        def note(path: tuple[Any, ...], x: Any) -> Any:
            if is_array(x):
                self.paths.append(path)
                self.arrays.append(x)
            return x

        map_leaves(note, self.parts)

    def __call__(self, arrays: Iterable[Any]) -> tuple[Any, Any]:
        """The output, and the copies of the arguments as the function left them."""
        remaining = iter(arrays)
        parts = map_leaves(lambda _, x: next(remaining) if is_array(x) else x, self.parts)
        return parts["fn"](*parts["args"], **parts["kwargs"]), parts

    def results(self, arrays: Sequence[Any]) -> list[Any]:
        """The arrays that the call returns or stores. XLA would drop the work for any other."""
        output, parts = self(arrays)
        given = set(map(id, arrays))
        stored = {id(x): x for x in jax.tree.leaves(parts) if id(x) not in given}
        return list(filter(is_array, [*jax.tree.leaves(output), *stored.values()]))


def is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def map_leaves(f: Callable[[Any, Any], Any], tree: Any) -> Any:
    """``jax.tree.map_with_path``, but an object met twice is copied once: tied weights stay so."""
    copies: dict[int, Any] = {}

    def copied(path: tuple[Any, ...], node: Any) -> Any:
        if id(node) in copies:
            return copies[id(node)][0]
        children, structure = jax.tree.flatten_with_path(node, is_leaf=lambda x: x is not node)
        if children and children[0][1] is node:
            return f(path, node)
        copy = jax.tree.unflatten(structure, [copied(path + key, x) for key, x in children])
        if not isinstance(node, tuple | list | dict):
            copies[id(node)] = copy, node  # held, so that no other object takes its id
        return copy

    return copied((), tree)


def library_paths() -> tuple[str, ...]:
    """The directories of the packages whose code is not the user's."""
    packages = (sys.modules.get(name) for name in _LIBRARIES)
    return tuple(os.path.join(path, "") for p in packages for path in getattr(p, "__path__", ()))

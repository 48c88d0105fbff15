"""Helpers for pytrees and their lists of leaves."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np


def replace_where(items: Iterable[Any], flags: Iterable[bool], new: Iterable[Any]) -> list[Any]:
    """``items``, with the flagged ones replaced by ``new`` in turn. It undoes ``chosen``."""
    rest = iter(new)
    return [next(rest) if flag else item for item, flag in zip(items, flags, strict=True)]


def is_variable(x: Any) -> bool:
    return hasattr(type(x), "set_raw_value")


def has_same_leaves(a: Any, b: Any) -> bool:
    """Whether two pytrees hold the very same objects."""
    return list(map(id, jax.tree.leaves(a))) == list(map(id, jax.tree.leaves(b)))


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

"""Helpers for pytrees and their lists of leaves."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax.tree_util import KeyPath

from flax_xla_ops._core.types import PyTree


def is_array(x: object) -> bool:
    """Returns whether ``x`` is a JAX or NumPy array, a NumPy scalar or a ``ShapeDtypeStruct``."""
    return isinstance(x, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def has_same_leaves(a: PyTree, b: PyTree) -> bool:
    """Returns whether two pytrees hold the very same objects, in the same order."""
    return list(map(id, jax.tree.leaves(a))) == list(map(id, jax.tree.leaves(b)))


def map_leaves(f: Callable[[KeyPath, Any], Any], tree: PyTree) -> PyTree:
    """Maps ``f(path, leaf)`` over ``tree``, and preserves shared references.

    Unlike ``jax.tree.map_with_path``, it copies a node that appears twice only once, so tied
    weights stay tied. Tuples, lists and dicts are copied each time.
    """
    # Each entry also holds the original, so that no other object can take its id.
    copies: dict[int, tuple[PyTree, PyTree]] = {}

    def map_node(path: KeyPath, node: PyTree) -> PyTree:
        if id(node) in copies:
            return copies[id(node)][0]
        children, treedef = jax.tree.flatten_with_path(node, is_leaf=lambda x: x is not node)
        if children and children[0][1] is node:  # a leaf flattens to itself
            return f(path, node)
        copy = jax.tree.unflatten(treedef, [map_node(path + key, x) for key, x in children])
        if not isinstance(node, tuple | list | dict):
            copies[id(node)] = copy, node
        return copy

    return map_node((), tree)


def replace_where(items: Iterable[Any], flags: Iterable[bool], new: Iterable[Any]) -> list[Any]:
    """Returns ``items``, with each flagged one replaced by the next of ``new``.

    It puts back what ``itertools.compress(items, flags)`` picks out.
    """
    remaining = iter(new)
    return [next(remaining) if flag else item for item, flag in zip(items, flags, strict=True)]


def as_list(value: Any) -> list[Any]:
    """Returns the items of a list or tuple, or else a list of ``value`` alone."""
    return list(value) if isinstance(value, list | tuple) else [value]

"""Dotted names for a pytree's leaves, such as ``params.head.kernel``. They key the checkpoints."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from jax.tree_util import KeyPath

from flax_xla_ops._core import compat
from flax_xla_ops._core.types import PyTree


def map_with_names(f: Callable[[str, Any], Any], tree: PyTree) -> PyTree:
    """Maps ``f(name, leaf)`` over a pytree.

    The names omit the key under which an ``nnx.Variable`` holds its value, which is Flax's detail.
    """

    def map_variable(path: KeyPath, variable: PyTree) -> PyTree:
        def apply(inner_path: KeyPath, leaf: Any) -> Any:
            keys = (*path, *compat.strip_variable_key(inner_path))
            return f(jax.tree_util.keystr(keys, simple=True, separator="."), leaf)

        return jax.tree.map_with_path(apply, variable)

    return jax.tree.map_with_path(map_variable, tree, is_leaf=lambda x: isinstance(x, nnx.Variable))


def flatten_with_names(tree: PyTree) -> dict[str, Any]:
    """Returns a pytree's leaves, keyed by their names."""
    leaves: dict[str, Any] = {}
    map_with_names(leaves.__setitem__, tree)
    return leaves

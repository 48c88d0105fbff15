"""Names for a state's arrays, such as ``params.head.kernel``. Checkpoints are keyed by them."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx


def map_named(f: Callable[[str, Any], Any], tree: Any) -> Any:
    """``jax.tree.map`` with each leaf's name, which leaves out how NNX wraps a variable."""

    def within(path: Any, node: Any) -> Any:
        def apply(inner: Any, x: Any) -> Any:
            return f(jax.tree_util.keystr((*path, *inner[1:]), simple=True, separator="."), x)

        return jax.tree.map_with_path(apply, node)

    return jax.tree.map_with_path(within, tree, is_leaf=lambda x: isinstance(x, nnx.Variable))


def by_name(tree: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    map_named(found.__setitem__, tree)
    return found

"""Partition specs in a layer's config, which holds only JSON."""

from typing import Any

import jax

from flax_xla_ops._core.specs import check_is_spec

_SPEC, _UNCONSTRAINED = "PartitionSpec", -1


def as_lists(tree: Any) -> Any:
    """Keras treats tuples and lists alike, where JAX tells them apart."""
    if isinstance(tree, dict):
        return {key: as_lists(item) for key, item in tree.items()}
    return list(map(as_lists, tree)) if isinstance(tree, list | tuple) else tree


def encoded(name: str, specs: Any) -> Any:
    """A tree of specs as JSON."""

    def entry(axes: Any) -> Any:
        return _UNCONSTRAINED if axes is jax.P.UNCONSTRAINED else as_lists(axes)

    def spec(given: Any) -> Any:
        check_is_spec(name, given)
        return {_SPEC: list(map(entry, given))}

    return jax.tree.map(spec, as_lists(specs))


def decoded(config: Any) -> Any:
    """The inverse of ``encoded``."""

    def entry(axes: Any) -> Any:
        if axes == _UNCONSTRAINED:
            return jax.P.UNCONSTRAINED
        return tuple(axes) if isinstance(axes, list) else axes

    def is_spec(node: Any) -> bool:
        return isinstance(node, dict) and _SPEC in node

    def spec(node: Any) -> jax.P:
        return jax.P(*map(entry, node[_SPEC]))

    return jax.tree.map(spec, as_lists(config), is_leaf=is_spec)

"""Converts partition specs to and from JSON, which is all that a layer's config can hold."""

from typing import Any

import jax

from flax_xla_ops._core.specs import check_is_spec
from flax_xla_ops._core.types import PyTree

# Users' .keras files hold these two values.
_SPEC_KEY = "PartitionSpec"
_UNCONSTRAINED = -1


def serialize_specs(name: str, specs: PyTree) -> PyTree:
    """Returns a tree of specs as JSON. ``name`` is the argument that an error blames."""

    def serialize_entry(entry: Any) -> Any:
        return _UNCONSTRAINED if entry is jax.P.UNCONSTRAINED else tuples_to_lists(entry)

    def serialize_spec(spec: jax.P) -> dict[str, list[Any]]:
        check_is_spec(name, spec)
        return {_SPEC_KEY: list(map(serialize_entry, spec))}

    return jax.tree.map(serialize_spec, tuples_to_lists(specs))


def deserialize_specs(config: PyTree) -> PyTree:
    """Returns the tree of specs that ``serialize_specs`` turned into ``config``."""

    def deserialize_entry(entry: Any) -> Any:
        if entry == _UNCONSTRAINED:
            return jax.P.UNCONSTRAINED
        return tuple(entry) if isinstance(entry, list) else entry

    def deserialize_spec(node: dict[str, list[Any]]) -> jax.P:
        return jax.P(*map(deserialize_entry, node[_SPEC_KEY]))

    def is_serialized_spec(node: PyTree) -> bool:
        return isinstance(node, dict) and _SPEC_KEY in node

    return jax.tree.map(deserialize_spec, tuples_to_lists(config), is_leaf=is_serialized_spec)


def tuples_to_lists(tree: PyTree) -> PyTree:
    """Replaces every tuple with a list. Keras treats the two alike, but JAX's pytrees do not."""
    if isinstance(tree, dict):
        return {key: tuples_to_lists(item) for key, item in tree.items()}
    return list(map(tuples_to_lists, tree)) if isinstance(tree, list | tuple) else tree

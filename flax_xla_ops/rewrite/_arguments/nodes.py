"""The types of container in a call's arguments, and how each is flattened, rebuilt and updated."""

from collections.abc import Iterable, Sequence
from functools import partial
from types import MethodType
from typing import Any, TypeAlias

import jax
from jax.tree_util import KeyPath, PyTreeDef

from flax_xla_ops._core import compat
from flax_xla_ops.rewrite._arguments.contents import (
    contains,
    get_members,
    is_plain_object,
    is_state,
    is_traceable,
)
from flax_xla_ops.rewrite._arguments.statics import Snapshot, is_hashable


class NodeType:
    """How to rebuild and update one type of node, from its hashable ``aux_data`` and children."""

    is_mutable = True
    """Whether a node has an identity, so that all references to it see its changes."""

    def make_empty(self, aux_data: Any) -> Any:
        """Returns an empty node for ``update``, or ``None`` if ``unflatten`` must build it.

        Building a node in two steps lets its children refer to it.
        """

    def unflatten(self, aux_data: Any, children: list[Any]) -> Any:
        """Returns a new node."""
        raise NotImplementedError

    def update(self, node: Any, aux_data: Any, children: list[Any]) -> None:
        """Replaces the contents of ``node`` in place."""
        raise NotImplementedError

    def can_update(self, aux_data: Any, new_aux_data: Any) -> bool:
        """Returns whether ``update`` can apply this change of ``aux_data``."""
        return True


class _List(NodeType):
    def make_empty(self, aux_data: Any) -> Any:
        return []

    def update(self, node: Any, aux_data: Any, children: list[Any]) -> None:
        node[:] = children


class _Dict(NodeType):
    def make_empty(self, aux_data: Any) -> Any:
        return {}

    def update(self, node: Any, aux_data: Any, children: list[Any]) -> None:
        node.clear()
        node.update(zip(aux_data, children, strict=True))


class _Object(NodeType):
    """A plain or NNX object. Its ``aux_data`` is its class and the names of its attributes.

    See ``test_nnx_object_is_rebuilt_from_its_vars``.
    """

    def make_empty(self, aux_data: Any) -> Any:
        return aux_data[0].__new__(aux_data[0])

    def update(self, node: Any, aux_data: Any, children: list[Any]) -> None:
        _DICT.update(vars(node), aux_data[1], children)


class _Pytree(NodeType):
    def unflatten(self, aux_data: Any, children: list[Any]) -> Any:
        return aux_data.unflatten(children)

    def update(self, node: Any, aux_data: Any, children: list[Any]) -> None:
        new = self.unflatten(aux_data, children)
        old, new = (node, new) if isinstance(node, dict) else (vars(node), vars(new))
        _DICT.update(old, new, list(new.values()))


class _FrozenPytree(_Pytree):
    is_mutable = False


class _Variable(_Pytree):
    def update(self, node: Any, aux_data: Any, children: list[Any]) -> None:
        compat.set_raw_value(node, *children)

    def can_update(self, aux_data: Any, new_aux_data: Any) -> bool:
        return aux_data == new_aux_data


class _Immutable(NodeType):
    """A tuple, a method or a ``partial``. Its ``aux_data`` is its constructor."""

    is_mutable = False

    def unflatten(self, aux_data: Any, children: list[Any]) -> Any:
        return aux_data(children)


class _Unhashable(NodeType):
    """A static value that cannot be hashed. Its ``aux_data`` is a ``Snapshot``."""

    def unflatten(self, aux_data: Any, children: list[Any]) -> Any:
        return aux_data.copy()

    def can_update(self, aux_data: Any, new_aux_data: Any) -> bool:
        return False


_LIST, _DICT, _OBJECT = _List(), _Dict(), _Object()
_IMMUTABLE, _UNHASHABLE = _Immutable(), _Unhashable()
_PYTREE, _FROZEN_PYTREE, _VARIABLE = _Pytree(), _FrozenPytree(), _Variable()

FlatNode: TypeAlias = tuple[NodeType, Any, Iterable[Any]]


class TracedNumber:
    """A Python number that is state, like a step count, and is traced to avoid recompiling."""

    def __init__(self, value: Any) -> None:
        self.value = value


def flatten_node(x: Any) -> FlatNode | None:
    """Returns the node type, ``aux_data`` and children of ``x``, or ``None`` for a static leaf."""
    if type(x) is tuple:
        return _IMMUTABLE, tuple, x
    if type(x) is list:
        return _LIST, None, x
    if type(x) is dict:
        return _DICT, tuple(x), x.values()
    if not compat.is_nnx_object(x):
        keyed_children, treedef = jax.tree.flatten_with_path(x, lambda child: child is not x)
        if not keyed_children or keyed_children[0][1] is not x:
            return _flatten_pytree(x, treedef, keyed_children)
        if not contains(is_state, x):
            if is_hashable(x):
                return None
            if not is_plain_object(x) or contains(is_traceable, x):  # its NumPy arrays stay static
                return _UNHASHABLE, Snapshot.of(x), ()
    if isinstance(x, MethodType | partial):
        constructor = _make_method if isinstance(x, MethodType) else _make_partial
        return _IMMUTABLE, constructor, get_members(x)
    names = tuple(sorted(vars(x)))  # NNX's transforms reorder them
    return _OBJECT, (type(x), names), map(vars(x).get, names)


def _flatten_pytree(
    x: Any, treedef: PyTreeDef, keyed_children: Sequence[tuple[KeyPath, Any]]
) -> FlatNode:
    x_is_variable = compat.is_variable(x)

    def mark_traced_number(path: KeyPath, value: Any) -> Any:
        if type(value) not in (int, float):
            return value
        # A field named step, among arrays, is taken to be a TrainState's.
        is_step = getattr(path[0], "name", None) == "step" and contains(is_traceable, x)
        return TracedNumber(value) if x_is_variable or is_step else value

    children = [mark_traced_number(path, value) for path, value in keyed_children]
    if x_is_variable:
        return _VARIABLE, treedef, children
    is_mutable = not isinstance(x, tuple) and (isinstance(x, dict) or hasattr(x, "__dict__"))
    return _PYTREE if is_mutable else _FROZEN_PYTREE, treedef, children


def _make_method(children: list[Any]) -> Any:
    return MethodType(*children)


def _make_partial(children: list[Any]) -> Any:
    function, args, keywords = children
    return partial(function, *args, **keywords)

"""The kinds of container that a call's arrays lie in: how each is opened, made and updated."""

from collections.abc import Iterable, Sequence
from functools import partial
from types import MethodType
from typing import Any, TypeAlias

import jax

from flax_xla_ops._core.pytrees import is_variable
from flax_xla_ops.rewrite._arguments.contents import (
    holds,
    is_array,
    is_nnx_object,
    is_plain,
    is_state,
    parts,
)
from flax_xla_ops.rewrite._arguments.statics import Snapshot, is_hashable


class Kind:
    """A node is a hashable ``form`` and its children."""

    mutable = True
    """Whether a node has an identity, which its holders share."""

    def empty(self, form: Any) -> Any:
        """A node for ``fill``, which its own children may refer to. ``None`` asks for ``make``."""

    def make(self, form: Any, children: list[Any]) -> Any:
        raise NotImplementedError

    def fill(self, node: Any, form: Any, children: list[Any]) -> None:
        raise NotImplementedError

    def can_become(self, form: Any, new_form: Any) -> bool:
        return True


class _List(Kind):
    def empty(self, form: Any) -> Any:
        return []

    def fill(self, node: Any, form: Any, children: list[Any]) -> None:
        node[:] = children


class _Dict(Kind):
    def empty(self, form: Any) -> Any:
        return {}

    def fill(self, node: Any, form: Any, children: list[Any]) -> None:
        node.clear()
        node.update(zip(form, children, strict=True))


class _Object(Kind):
    def empty(self, form: Any) -> Any:
        return form[0].__new__(form[0])

    def fill(self, node: Any, form: Any, children: list[Any]) -> None:
        _DICT.fill(vars(node), form[1], children)


class _Pytree(Kind):
    def make(self, form: Any, children: list[Any]) -> Any:
        return form.unflatten(children)

    def fill(self, node: Any, form: Any, children: list[Any]) -> None:
        new = self.make(form, children)
        old, new = (node, new) if isinstance(node, dict) else (vars(node), vars(new))
        _DICT.fill(old, new, list(new.values()))


class _FrozenPytree(_Pytree):
    mutable = False


class _Variable(_Pytree):
    def fill(self, node: Any, form: Any, children: list[Any]) -> None:
        node.set_raw_value(*children)

    def can_become(self, form: Any, new_form: Any) -> bool:
        return form == new_form


class _Bound(Kind):
    """A tuple, a method or a ``partial``. Its form makes it."""

    mutable = False

    def make(self, form: Any, children: list[Any]) -> Any:
        return form(children)


class _Unhashable(Kind):
    def make(self, form: Any, children: list[Any]) -> Any:
        return form.copy()

    def can_become(self, form: Any, new_form: Any) -> bool:
        return False


_LIST, _DICT, _OBJECT, _BOUND, _UNHASHABLE = _List(), _Dict(), _Object(), _Bound(), _Unhashable()
_PYTREE, _FROZEN, _VARIABLE = _Pytree(), _FrozenPytree(), _Variable()

Opened: TypeAlias = tuple[Kind, Any, Iterable[Any]]


class Counter:
    """A Python number that is state: compiled in, it would make every step a new program."""

    def __init__(self, value: Any) -> None:
        self.value = value


def opened(x: Any) -> Opened | None:
    """The kind, form and children of ``x``, or ``None`` if it is a hashable leaf."""
    if type(x) is tuple:
        return _BOUND, tuple, x
    if type(x) is list:
        return _LIST, None, x
    if type(x) is dict:
        return _DICT, tuple(x), x.values()
    if not is_nnx_object(x):
        found, form = jax.tree.flatten_with_path(x, lambda child: child is not x)
        if not found or found[0][1] is not x:
            return _opened_pytree(x, form, found)
        if not holds(is_state, x):
            if is_hashable(x):
                return None
            if not is_plain(x) or holds(is_array, x):  # its NumPy arrays stay static with it
                return _UNHASHABLE, Snapshot.of(x), ()
    if isinstance(x, MethodType | partial):
        return _BOUND, _method if isinstance(x, MethodType) else _partial, parts(x)
    names = tuple(sorted(vars(x)))  # NNX's transforms reorder them
    return _OBJECT, (type(x), names), map(vars(x).get, names)


def _opened_pytree(x: Any, form: Any, found: Sequence[tuple[Any, Any]]) -> Opened:
    variable = is_variable(x)

    def child(path: Any, value: Any) -> Any:
        if type(value) not in (int, float):
            return value
        is_step = getattr(path[0], "name", None) == "step" and holds(is_array, x)  # a TrainState's
        return Counter(value) if variable or is_step else value

    children = [child(*pair) for pair in found]
    if variable:
        return _VARIABLE, form, children
    mutable = not isinstance(x, tuple) and (isinstance(x, dict) or hasattr(x, "__dict__"))
    return _PYTREE if mutable else _FROZEN, form, children


def _method(children: list[Any]) -> Any:
    return MethodType(*children)


def _partial(children: list[Any]) -> Any:
    function, args, keywords = children
    return partial(function, *args, **keywords)

"""The kinds of container that a call's arrays lie in: how each is opened, made and updated."""

from collections.abc import Iterable, Sequence
from functools import partial
from types import MethodType, SimpleNamespace
from typing import Any, TypeAlias

import jax
import numpy as np

from flax_xla_ops.rewrite.statics import Snapshot, is_hashable
from flax_xla_ops.spmd.calls import is_variable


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
    if not _is_nnx_object(x):
        found, form = jax.tree.flatten_with_path(x, lambda child: child is not x)
        if not found or found[0][1] is not x:
            return _opened_pytree(x, form, found)
        if not any(map(_holds_state, _parts(x))):
            return None if is_hashable(x) else (_UNHASHABLE, Snapshot.of(x), ())
    if isinstance(x, MethodType | partial):
        return _BOUND, _method if isinstance(x, MethodType) else _partial, _parts(x)
    names = tuple(sorted(vars(x)))  # NNX's transforms reorder them
    return _OBJECT, (type(x), names), map(vars(x).get, names)


def _opened_pytree(x: Any, form: Any, found: Sequence[tuple[Any, Any]]) -> Opened:
    variable = is_variable(x)

    def child(path: Any, value: Any) -> Any:
        is_state = variable or getattr(path[0], "name", None) == "step"  # as in TrainState
        return Counter(value) if is_state and type(value) in (int, float) else value

    children = [child(*pair) for pair in found]
    if variable:
        return _VARIABLE, form, children
    mutable = not isinstance(x, tuple) and (isinstance(x, dict) or hasattr(x, "__dict__"))
    return _PYTREE if mutable else _FROZEN, form, children


def _parts(x: Any) -> Sequence[Any]:
    """What an object that is no pytree holds, if a copy of it can be made from that."""
    if isinstance(x, MethodType):
        return x.__func__, x.__self__
    if type(x) is partial:
        return x.func, x.args, x.keywords
    plain = type(x).__new__ in (object.__new__, SimpleNamespace.__new__)
    return list(vars(x).values()) if plain and hasattr(x, "__dict__") else ()


def _method(parts: list[Any]) -> Any:
    return MethodType(*parts)


def _partial(parts: list[Any]) -> Any:
    return partial(parts[0], *parts[1], **parts[2])


def _holds_state(x: Any, depth: int = 3) -> bool:
    """Whether JAX arrays or NNX state lie in ``x``, behind at most ``depth`` plain objects."""

    def is_state(x: Any) -> bool:
        return is_variable(x) or _is_nnx_object(x) or isinstance(x, jax.Array)

    for leaf in jax.tree.leaves(x, lambda x: is_state(x) or isinstance(x, dict)):
        if isinstance(leaf, dict):  # JAX would refuse keys that it cannot sort
            found = _holds_state(list(leaf.values()), depth)
        else:
            found = is_state(leaf) or (depth > 0 and _holds_state(_parts(leaf), depth - 1))
        if found:
            return True
    return False


def _is_nnx_object(x: Any) -> bool:
    """Modules, optimizers and ``Rngs``, whether or not their class is a pytree."""
    return type(type(x)).__module__.startswith("flax.nnx") and not is_variable(x)


def is_array(x: Any) -> bool:
    if isinstance(x, np.ndarray):
        return x.dtype.kind not in "OSUTMm"
    return isinstance(x, jax.Array | jax.Ref)

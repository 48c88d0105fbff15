"""Splitting a call into arrays and a hashable layout, and carrying its effects back.

The function runs on copies of its arguments. Objects and arrays are numbered, so a change to a
copy is a new description of that number, which is then applied to the caller's object.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from flax_xla_ops._core.pytrees import is_variable
from flax_xla_ops.rewrite._arguments.contents import ATOMS, is_array
from flax_xla_ops.rewrite._arguments.nodes import Counter, Kind, opened
from flax_xla_ops.rewrite._arguments.statics import Static


class Slot(NamedTuple):
    """The array, or else the mutable object, that has this number."""

    is_array: bool
    number: int


class Node(NamedTuple):
    kind: Kind
    form: Any
    parts: tuple["Slot | Node | Static", ...]


class Layout(NamedTuple):
    """Everything about a call but its arrays."""

    root: Any
    objects: tuple[Node, ...]


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Outcome:
    """A call's result, and the objects that it changed or made."""

    result: Any
    objects: dict[int, Node]


class Reader:
    """Describes values. ``arrays`` and ``objects`` keep their numbers, and others follow."""

    def __init__(
        self,
        arrays: Sequence[Any] = (),
        objects: Sequence[Any] = (),
        is_traced: Callable[[Any], bool] = is_array,
    ) -> None:
        self.arrays, self.objects, self._is_traced = list(arrays), list(objects), is_traced
        self.nodes: dict[int, Node] = {}
        self._slots = {id(x): Slot(True, number) for number, x in enumerate(arrays)}
        self._slots |= {id(x): Slot(False, number) for number, x in enumerate(objects)}
        for number, x in enumerate(objects):
            self.nodes[number] = self._node(opened(x))

    def read(self, x: Any) -> Slot | Node | Static:
        if type(x) in ATOMS:
            return Static(type(x), x)
        if (slot := self._slots.get(id(x))) is not None:
            return slot
        if type(x) is Counter or (not is_variable(x) and self._is_traced(x)):
            self.arrays.append(x.value if type(x) is Counter else x)
            return Slot(True, len(self.arrays) - 1)
        if (found := opened(x)) is None:
            return Static.of(x)
        if not found[0].mutable:
            return self._node(found)
        slot = self._slots[id(x)] = Slot(False, len(self.objects))
        self.objects.append(x)
        self.nodes[slot.number] = self._node(found)
        return slot

    def layout(self, call: Any) -> Layout:
        return Layout(self.read(call), tuple(self.nodes[n] for n in range(len(self.objects))))

    def _node(self, found: Any) -> Node:
        kind, form, children = found
        return Node(kind, form, tuple(map(self.read, children)))


class _Builder:
    """Undoes ``Reader``. It makes each numbered object that ``objects`` lacks."""

    def __init__(self, arrays: Sequence[Any], objects: Sequence[Any], nodes: Any) -> None:
        self._arrays, self.objects, self._nodes = arrays, dict(enumerate(objects)), nodes

    def build(self, part: Slot | Node | Static) -> Any:
        if isinstance(part, Static):
            return part.value
        if isinstance(part, Node):
            return part.kind.make(part.form, list(map(self.build, part.parts)))
        if part.is_array:
            return self._arrays[part.number]
        if part.number not in self.objects:
            node = self._nodes[part.number]
            if (empty := node.kind.empty(node.form)) is None:
                return self.objects.setdefault(part.number, self.build(node))
            self.objects[part.number] = empty
            self.update(part.number)
        return self.objects[part.number]

    def update(self, number: int) -> None:
        kind, form, parts = self._nodes[number]
        kind.fill(self.objects[number], form, list(map(self.build, parts)))


def run(layout: Layout, *arrays: Any) -> tuple[list[Any], Outcome]:
    """Makes the call ``(fn, args, keyword pairs)`` on copies. Returns the new arrays too."""
    builder = _Builder(arrays, (), layout.objects)
    fn, args, keywords = call = builder.build(layout.root)
    copies = [builder.objects[number] for number in range(len(layout.objects))]
    before = Reader(arrays, copies)
    given = before.read(call)
    result = fn(*args, **dict(keywords))

    after = Reader(arrays, copies)
    if after.read(call) != given:
        raise _lost("a static or immutable argument")
    outcome = Outcome(after.read(result), dict(after.nodes))
    for number, copy in enumerate(copies):
        old, new = before.nodes[number], after.nodes[number]
        if old == new:
            del outcome.objects[number]
        elif old.kind is not new.kind or not old.kind.can_become(old.form, new.form):
            raise _lost(f"{'the metadata of ' * is_variable(copy)}a {type(copy).__name__}")
    return after.arrays[len(arrays) :], outcome


def finish(call: Reader, arrays: Sequence[Any], outcome: Outcome) -> Any:
    """Gives the caller's objects the changes that ``run`` saw, and returns the result."""
    builder = _Builder([*call.arrays, *arrays], call.objects, outcome.objects)
    for number in outcome.objects:
        if number < len(call.objects):
            builder.update(number)
    return builder.build(outcome.result)


def _lost(what: str) -> ValueError:
    return ValueError(
        f"The function changed {what} in place, which accelerate cannot carry back to the "
        "caller. Return the new value, or make the change outside the function."
    )

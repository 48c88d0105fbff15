"""Flattening a call into arrays and a hashable definition, and writing its side effects back.

The function runs on copies of its arguments. Arrays and mutable objects are numbered, so a change
to a copy shows as a new definition for that number, which is then applied to the caller's object.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import jax

from flax_xla_ops._core import compat
from flax_xla_ops.rewrite._arguments.contents import ATOMIC_TYPES, is_traceable
from flax_xla_ops.rewrite._arguments.nodes import NodeType, TracedNumber, flatten_node
from flax_xla_ops.rewrite._arguments.statics import Static


class Slot(NamedTuple):
    """A reference to an array or a mutable object, by its number."""

    is_array: bool
    number: int


class NodeDef(NamedTuple):
    """The definition of a container: how to rebuild it, and the definitions of its children."""

    node_type: NodeType
    aux_data: Any
    children: tuple["ValueDef", ...]


ValueDef: TypeAlias = Slot | NodeDef | Static
"""A hashable definition of any value."""


class CallDef(NamedTuple):
    """Everything about a call but its arrays. ``root`` defines ``(fn, args, keyword pairs)``."""

    root: ValueDef
    objects: tuple[NodeDef, ...]


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class OutputDef:
    """The definitions of a call's result, and of the objects that it changed or created."""

    result: ValueDef
    objects: dict[int, NodeDef]


FlatOutput: TypeAlias = tuple[list[jax.Array], OutputDef]
"""The arrays that a call created, and everything else about its output."""


class Flattener:
    """Turns values into definitions, and numbers the arrays and mutable objects in them.

    The given ``arrays`` and ``objects`` keep their positions as numbers, and new ones follow.
    """

    def __init__(
        self,
        arrays: Sequence[jax.Array] = (),
        objects: Sequence[Any] = (),
        is_traced: Callable[[Any], bool] = is_traceable,
    ) -> None:
        self.arrays, self.objects, self._is_traced = list(arrays), list(objects), is_traced
        self.node_defs: dict[int, NodeDef] = {}
        self._slots = {id(x): Slot(True, number) for number, x in enumerate(arrays)}
        self._slots |= {id(x): Slot(False, number) for number, x in enumerate(objects)}
        for number, x in enumerate(objects):
            self.node_defs[number] = self._define_node(flatten_node(x))

    def flatten(self, x: Any) -> ValueDef:
        if type(x) in ATOMIC_TYPES:
            return Static(type(x), x)
        if (slot := self._slots.get(id(x))) is not None:
            return slot
        if type(x) is TracedNumber or (not compat.is_variable(x) and self._is_traced(x)):
            self.arrays.append(x.value if type(x) is TracedNumber else x)
            return Slot(True, len(self.arrays) - 1)
        if (flat_node := flatten_node(x)) is None:
            return Static.of(x)
        if not flat_node[0].is_mutable:
            return self._define_node(flat_node)
        slot = self._slots[id(x)] = Slot(False, len(self.objects))
        self.objects.append(x)
        self.node_defs[slot.number] = self._define_node(flat_node)
        return slot

    def flatten_call(
        self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> CallDef:
        root = self.flatten((fn, args, tuple(kwargs.items())))
        return CallDef(root, tuple(self.node_defs[n] for n in range(len(self.objects))))

    def _define_node(self, flat_node: Any) -> NodeDef:
        node_type, aux_data, children = flat_node
        return NodeDef(node_type, aux_data, tuple(map(self.flatten, children)))


class _Unflattener:
    """Turns definitions back into values, and creates each numbered object not in ``objects``."""

    def __init__(
        self,
        arrays: Sequence[jax.Array],
        objects: Sequence[Any],
        node_defs: Sequence[NodeDef] | Mapping[int, NodeDef],
    ) -> None:
        self._arrays, self.objects, self._node_defs = arrays, dict(enumerate(objects)), node_defs

    def unflatten(self, value_def: ValueDef) -> Any:
        if isinstance(value_def, Static):
            return value_def.value
        if isinstance(value_def, NodeDef):
            node_type, aux_data, children = value_def
            return node_type.unflatten(aux_data, list(map(self.unflatten, children)))
        number = value_def.number
        if value_def.is_array:
            return self._arrays[number]
        if number not in self.objects:
            node_def = self._node_defs[number]
            if (empty := node_def.node_type.make_empty(node_def.aux_data)) is None:
                return self.objects.setdefault(number, self.unflatten(node_def))
            self.objects[number] = empty
            self.update(number)
        return self.objects[number]

    def update(self, number: int) -> None:
        """Changes an object in place to match its definition."""
        node_type, aux_data, children = self._node_defs[number]
        node_type.update(self.objects[number], aux_data, list(map(self.unflatten, children)))


def run_on_copies(call_def: CallDef, *arrays: jax.Array) -> FlatOutput:
    """Makes the call on copies of its arguments, and returns its result and its changes to them."""
    unflattener = _Unflattener(arrays, (), call_def.objects)
    fn, args, keywords = call = unflattener.unflatten(call_def.root)
    copies = [unflattener.objects[number] for number in range(len(call_def.objects))]
    before = Flattener(arrays, copies)
    root_before = before.flatten(call)
    result = fn(*args, **dict(keywords))

    after = Flattener(arrays, copies)
    if after.flatten(call) != root_before:
        raise _mutation_error("a static or immutable argument")
    output_def = OutputDef(after.flatten(result), dict(after.node_defs))
    for number, copy in enumerate(copies):
        old, new = before.node_defs[number], after.node_defs[number]
        node_type = old.node_type
        if old == new:
            del output_def.objects[number]
        elif node_type is not new.node_type or not node_type.can_update(old.aux_data, new.aux_data):
            raise _mutation_error(
                f"{'the metadata of ' * compat.is_variable(copy)}a {type(copy).__name__}"
            )
    return after.arrays[len(arrays) :], output_def


def write_back(inputs: Flattener, new_arrays: Sequence[jax.Array], output_def: OutputDef) -> Any:
    """Applies what ``run_on_copies`` changed to the caller's objects, and returns the result."""
    unflattener = _Unflattener([*inputs.arrays, *new_arrays], inputs.objects, output_def.objects)
    for number in output_def.objects:
        if number < len(inputs.objects):
            unflattener.update(number)
    return unflattener.unflatten(output_def.result)


def _mutation_error(subject: str) -> ValueError:
    return ValueError(
        f"The function changed {subject} in place, which accelerate cannot carry back to the "
        "caller. Return the new value, or make the change outside the function."
    )

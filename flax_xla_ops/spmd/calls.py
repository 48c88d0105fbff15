"""Running a call on each device, with the state of the modules in it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import jax

from flax_xla_ops._core.region import Region, inside
from flax_xla_ops.spmd.shards import is_shards, on_each_device
from flax_xla_ops.spmd.state import joined_state, split_state


class Variable(Protocol):
    """Mutable state, as NNX holds it. It is a pytree."""

    def get_raw_value(self) -> Any: ...
    def set_raw_value(self, value: Any) -> None: ...


def is_variable(x: Any) -> bool:
    return hasattr(type(x), "set_raw_value")


class Call:
    """A call taken apart into plain values and the variables of its modules.

    A module may lay its variables out with a method ``variable_specs``, which yields
    ``(variable, spec)``. An outer module overrules an inner one. The rest are replicated.
    """

    def __init__(self, f: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._given = (f, args, kwargs)
        specs: dict[int, jax.P] = {}

        def visit(node: Any) -> bool:
            if hasattr(type(node), "variable_specs"):
                for variable, spec in node.variable_specs():
                    specs.setdefault(id(variable), spec)
            return is_shards(node) or is_variable(node)

        found, self._structure = jax.tree.flatten_with_path(self._given, visit)
        self._leaves = [x for _, x in found]
        # One that modules share stays shared. Their order must be the same in every process.
        slots = {id(x): _Slot(x, path, specs.get(id(x))) for path, x in found if is_variable(x)}
        self._slots = list(slots.values())
        self.values = [x for x in self._leaves if not is_variable(x)]
        self.shards = list(filter(is_shards, jax.tree.leaves(self._leaves, is_shards)))

    def run(self, region: Region) -> Any:
        if not region.manual and not self.shards:
            f, args, kwargs = self._given
            if not region.mesh.empty:  # every axis is manual already
                return f(*args, **kwargs)
            with inside(region):
                return f(*args, **kwargs)
        state = [slot.split(region) for slot in self._slots]
        leaves, structure = jax.tree.flatten((self.values, state), is_shards)
        result, written = on_each_device(
            lambda local: self._locally(*jax.tree.unflatten(structure, local)), leaves, region
        )
        whole = {i: self._slots[i].joined(value) for i, value in written.items()}
        for i, value in whole.items():
            self._slots[i].variable.set_raw_value(value)
        return result

    def _locally(self, values: Iterable[Any], state: list[Any]) -> tuple[Any, dict[int, Any]]:
        """Calls the function on copies. Returns its result, and what it wrote to each slot."""
        pairs = zip(self._slots, state, strict=True)
        copies = {id(slot.variable): slot.holding(value) for slot, value in pairs}
        plain = iter(values)
        leaves = [copies[id(x)] if is_variable(x) else next(plain) for x in self._leaves]
        f, args, kwargs = call = jax.tree.unflatten(self._structure, leaves)
        result = f(*args, **kwargs)

        known = set(map(id, copies.values()))
        for path, x in jax.tree.leaves_with_path(call, is_variable):
            if is_variable(x) and id(x) not in known:
                raise ValueError(
                    f"Per-shard code added the variable {_spelled(path)}, which would be lost. "
                    "Return the value, or create the variable beforehand."
                )
        now = [copy.get_raw_value() for copy in copies.values()]
        return result, {i: x for i, x in enumerate(now) if not same_arrays(x, state[i])}


def same_arrays(a: Any, b: Any) -> bool:
    """Whether two pytrees hold the very same objects."""
    return list(map(id, jax.tree.leaves(a))) == list(map(id, jax.tree.leaves(b)))


@dataclass(frozen=True)
class _Slot:
    variable: Variable
    path: Any
    spec: jax.P | None

    def holding(self, value: Any) -> Variable:
        structure = jax.tree.structure(self.variable, is_shards)
        return jax.tree.unflatten(structure, jax.tree.leaves(value))

    def split(self, region: Region) -> Any:
        value = self.variable.get_raw_value()
        return (
            value
            if is_shards(value)
            else split_state(_spelled(self.path), value, self.spec, region)
        )

    def joined(self, value: Any) -> Any:
        if is_shards(self.variable.get_raw_value()):
            return value
        return joined_state(_spelled(self.path), value, self.spec)


def _spelled(path: Any) -> str:
    """A variable's path within its module."""
    within = path[1:] if path[0].idx == 0 else path[2:]
    return repr(jax.tree_util.keystr(within, simple=True, separator="."))

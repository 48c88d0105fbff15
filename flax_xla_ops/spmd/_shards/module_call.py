"""Running a call on each device, with the state of the modules in it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import dropwhile
from types import MethodType
from typing import Any, Protocol

import jax

from flax_xla_ops._core.meshes import colocate
from flax_xla_ops._core.pytrees import has_same_leaves, is_variable
from flax_xla_ops.spmd._shards.context import ShardContext, use_shard_context
from flax_xla_ops.spmd._shards.shards import is_shards, merge_contexts, run_on_shards
from flax_xla_ops.spmd._shards.state import join_state, split_state


class Variable(Protocol):
    """Mutable state, as NNX holds it. It is a pytree."""

    def get_raw_value(self) -> Any: ...
    def set_raw_value(self, value: Any) -> None: ...


class ModuleCall:
    """A call taken apart into plain values and the variables of its modules.

    A module may lay its variables out with a method ``variable_specs``, which yields
    ``(variable, spec)``. An outer module overrules an inner one. The rest are replicated.
    """

    def __init__(self, f: Callable[..., Any], args: Any, kwargs: Any) -> None:
        if isinstance(method := f, MethodType):  # so that its module's state is found
            f, args = method.__func__, (method.__self__, *args)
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

    def run(self, context: ShardContext) -> Any:
        if not context.manual and not self.shards:
            f, args, kwargs = self._given
            if not context.mesh.empty:  # every axis is manual already
                return f(*args, **kwargs)
            with use_shard_context(context):
                return f(*args, **kwargs)
        held = [slot.variable.get_raw_value() for slot in self._slots]
        arrays, shape = jax.tree.flatten((self.values, held))
        values, held = jax.tree.unflatten(shape, colocate(arrays))
        state = [slot.split(value, context) for slot, value in zip(self._slots, held, strict=True)]
        leaves, structure = jax.tree.flatten((values, state), is_shards)
        parts = filter(is_shards, jax.tree.leaves(state, is_shards))
        context = merge_contexts(context.mesh, [context, *(x.context for x in parts)])
        result, written = run_on_shards(
            lambda local: self._locally(*jax.tree.unflatten(structure, local)), leaves, context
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

        known = set(map(id, leaves))
        for path, x in jax.tree.leaves_with_path(call, lambda x: is_shards(x) or is_variable(x)):
            if id(x) not in known and (is_variable(x) or _is_attribute(path, x)):
                raise ValueError(
                    f"Per-shard code set {_spelled(path)}, which would be lost. Return the value, "
                    "or keep it in a variable that exists beforehand."
                )
        now = [copy.get_raw_value() for copy in copies.values()]
        return result, {i: x for i, x in enumerate(now) if not has_same_leaves(x, state[i])}


@dataclass(frozen=True)
class _Slot:
    variable: Variable
    path: Any
    spec: jax.P | None

    def holding(self, value: Any) -> Variable:
        structure = jax.tree.structure(self.variable, is_shards)
        return jax.tree.unflatten(structure, jax.tree.leaves(value))

    def split(self, value: Any, context: ShardContext) -> Any:
        return (
            value
            if is_shards(value)
            else split_state(_spelled(self.path), value, self.spec, context)
        )

    def joined(self, value: Any) -> Any:
        if is_shards(self.variable.get_raw_value()):
            return value
        return join_state(_spelled(self.path), value, self.spec)


def _is_attribute(path: Any, x: Any) -> bool:
    return isinstance(x, jax.Array) and any(
        isinstance(key, jax.tree_util.GetAttrKey) for key in path
    )


def _spelled(path: Any) -> str:
    """A variable's path within its module."""
    within = (
        tuple(dropwhile(lambda key: not isinstance(key, jax.tree_util.GetAttrKey), path))
        or path[1:]
    )
    return repr(jax.tree_util.keystr(within, simple=True, separator="."))

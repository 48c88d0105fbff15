"""Runs a call on each device, and carries the state of its modules in and out."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import dropwhile
from types import MethodType
from typing import Any

import jax
from jax.tree_util import GetAttrKey, KeyPath

from flax_xla_ops._core import compat
from flax_xla_ops._core.meshes import colocate
from flax_xla_ops._core.pytrees import has_same_leaves
from flax_xla_ops._core.types import PyTree
from flax_xla_ops.spmd._shards.context import ShardContext, merge_contexts, use_shard_context
from flax_xla_ops.spmd._shards.shards import is_shards, run_on_shards
from flax_xla_ops.spmd._shards.state import join_state, split_state


class ModuleCall:
    """A call, flattened into plain values and the variables of its modules.

    A module may shard its variables with a method ``variable_specs``, which yields
    ``(variable, spec)``. An outer module overrides an inner one. Other variables are replicated.

    Attributes:
        values: The leaves of the call that are not variables. The caller may replace them.
        shards: Every ``Shards`` in the call, including those that variables hold.
    """

    def __init__(
        self, f: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        if isinstance(method := f, MethodType):  # A bound method would hide its module's state.
            f, args = method.__func__, (method.__self__, *args)
        self._call = (f, args, kwargs)
        specs: dict[int, jax.P] = {}

        def visit(node: Any) -> bool:
            """Collects a module's specs, and returns whether ``node`` is a leaf."""
            if hasattr(type(node), "variable_specs"):
                for variable, spec in node.variable_specs():
                    specs.setdefault(id(variable), spec)
            return is_shards_or_variable(node)

        leaves, self._treedef = jax.tree.flatten_with_path(self._call, visit)
        self._leaves = [x for _, x in leaves]
        # A shared variable gets one slot. A dict keeps the slots in one order in every process.
        slots = {
            id(x): _Slot(x, path, specs.get(id(x))) for path, x in leaves if compat.is_variable(x)
        }
        self._slots = list(slots.values())
        self.values = [x for x in self._leaves if not compat.is_variable(x)]
        self.shards = list(filter(is_shards, jax.tree.leaves(self._leaves, is_shards)))

    def run(self, context: ShardContext) -> PyTree:
        """Makes the call on each device, writes back the updated state, and returns the result."""
        if not context.manual and not self.shards:
            f, args, kwargs = self._call
            if not context.mesh.empty:  # Every axis is already manual.
                return f(*args, **kwargs)
            with use_shard_context(context):
                return f(*args, **kwargs)
        state = [compat.get_raw_value(slot.variable) for slot in self._slots]
        leaves, treedef = jax.tree.flatten((self.values, state))
        values, state = jax.tree.unflatten(treedef, colocate(leaves))
        state = [slot.split(value, context) for slot, value in zip(self._slots, state, strict=True)]
        state_shards = filter(is_shards, jax.tree.leaves(state, is_shards))
        context = merge_contexts(context.mesh, [context, *(x.context for x in state_shards)])

        leaves, treedef = jax.tree.flatten((values, state), is_shards)
        result, updates = run_on_shards(
            lambda local: self._run_locally(*jax.tree.unflatten(treedef, local)), leaves, context
        )
        # Join every update before writing any, so that an error leaves the modules unchanged.
        joined = {i: self._slots[i].join(value) for i, value in updates.items()}
        for i, value in joined.items():
            compat.set_raw_value(self._slots[i].variable, value)
        return result

    def _run_locally(
        self, values: Iterable[Any], state: list[PyTree]
    ) -> tuple[PyTree, dict[int, PyTree]]:
        """Makes the call on copies of the variables. Returns its result and updates, by slot."""
        pairs = zip(self._slots, state, strict=True)
        copies = {id(slot.variable): slot.copy_with(value) for slot, value in pairs}
        remaining = iter(values)
        leaves = [copies[id(x)] if compat.is_variable(x) else next(remaining) for x in self._leaves]
        f, args, kwargs = call = jax.tree.unflatten(self._treedef, leaves)
        result = f(*args, **kwargs)

        known = set(map(id, leaves))
        for path, x in jax.tree.leaves_with_path(call, is_shards_or_variable):
            if id(x) not in known and (compat.is_variable(x) or _is_array_attribute(path, x)):
                raise ValueError(
                    f"Per-shard code set {_format_path(path)}, which would be lost. Return the "
                    "value, or keep it in a variable that exists beforehand."
                )
        new_state = [compat.get_raw_value(copy) for copy in copies.values()]
        return result, {i: x for i, x in enumerate(new_state) if not has_same_leaves(x, state[i])}


@dataclass(frozen=True)
class _Slot:
    """One variable of a call, with its path in the call and its spec."""

    variable: PyTree
    path: KeyPath
    spec: jax.P | None

    def copy_with(self, value: PyTree) -> PyTree:
        treedef = jax.tree.structure(self.variable, is_shards)
        return jax.tree.unflatten(treedef, jax.tree.leaves(value))

    def split(self, value: PyTree, context: ShardContext) -> PyTree:
        if is_shards(value):
            return value
        return split_state(_format_path(self.path), value, self.spec, context)

    def join(self, value: PyTree) -> PyTree:
        if is_shards(compat.get_raw_value(self.variable)):
            return value
        return join_state(_format_path(self.path), value, self.spec)


def is_shards_or_variable(x: Any) -> bool:
    return is_shards(x) or compat.is_variable(x)


def _is_array_attribute(path: KeyPath, x: Any) -> bool:
    return isinstance(x, jax.Array) and any(isinstance(key, GetAttrKey) for key in path)


def _format_path(path: KeyPath) -> str:
    """Formats a variable's path within its module, such as ``'layers.0.mean'``."""
    in_module = tuple(dropwhile(lambda key: not isinstance(key, GetAttrKey), path))
    return repr(jax.tree_util.keystr(in_module or path[1:], simple=True, separator="."))

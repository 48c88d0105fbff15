"""Running a call on each device, with the state of the modules in it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import jax
import numpy as np

from flax_xla_ops._core.mesh import device_count
from flax_xla_ops._core.region import Region, inside
from flax_xla_ops.spmd.conversions import full_to_shard, to_full
from flax_xla_ops.spmd.shards import Shards, is_shards, on_each_device, without_lone_axes
from flax_xla_ops.spmd.specs import check_spec, only, spec_axes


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
        whole = {i: self._slots[i].joined(value, region) for i, value in written.items()}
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
        if is_shards(value) or not spec_axes(spec := self._spec_in(region)):
            return value
        for x in jax.tree.leaves(value):
            for size, entry in zip(x.shape, spec, strict=False):
                if size % (ways := device_count(region.mesh, entry)):
                    raise ValueError(
                        f"{_spelled(self.path)} has shape {x.shape}, which {spec} splits unevenly "
                        f"over {ways} devices. Make that size a multiple of {ways}."
                    )
        with jax.sharding.use_abstract_mesh(region.mesh):
            return full_to_shard(value, spec, axis_names=region.manual)

    def joined(self, value: Any, region: Region) -> Any:
        if is_shards(self.variable.get_raw_value()):
            return value
        spec = self._spec_in(region)

        def join(x: Shards) -> jax.Array:
            x = without_lone_axes(x)
            if strays := [axis for axis in x.axes if axis not in spec_axes(spec)]:
                raise ValueError(
                    f"Per-shard code gave {_spelled(self.path)} a value that differs along mesh "
                    f"axes {strays}, but it is one array for all devices. Reduce it with "
                    "spmd.all_reduce. Our BatchNorm does so; stock Flax's does not."
                )
            with jax.sharding.use_abstract_mesh(region.mesh):
                return to_full(Shards(x.stacked, x.axes, replace(x.region, cuts=())), spec)

        return jax.tree.map(join, value, is_leaf=is_shards)

    def _spec_in(self, region: Region) -> jax.P:
        if self.spec is None:
            return jax.P()
        for x in jax.tree.leaves(self.variable):
            check_spec(f"The spec of {_spelled(self.path)}", self.spec, np.shape(x), region.mesh)
        return only(self.spec, region.manual)


def _spelled(path: Any) -> str:
    """A variable's path within its module."""
    within = path[1:] if path[0].idx == 0 else path[2:]
    return repr(jax.tree_util.keystr(within, simple=True, separator="."))

"""``per_shard``, and the decorator that lifts ops and layers to ``Shards``."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import wraps
from typing import Any, Protocol, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from flax_xla_ops._core.mesh import device_count, mesh_in_force
from flax_xla_ops._core.region import AxisNames, Region, as_names, check_known, inside
from flax_xla_ops.spmd.conversions import full_to_shard, to_full
from flax_xla_ops.spmd.manual import free_axes
from flax_xla_ops.spmd.shards import (
    Shards,
    common_region,
    is_shards,
    on_each_device,
    without_lone_axes,
)
from flax_xla_ops.spmd.specs import check_spec, only, spec_axes

Function = TypeVar("Function", bound=Callable[..., Any])


class Variable(Protocol):
    """Mutable state, as NNX holds it. It is a pytree."""

    def get_raw_value(self) -> Any: ...
    def set_raw_value(self, value: Any) -> None: ...


def per_shard(
    f: Callable[..., Any],
    *,
    axis_names: Collection[str] | None = None,
    batch_axes: AxisNames | None = None,
) -> Callable[..., Any]:
    """Makes ``f`` run on each device's local arrays, and return ``Shards``.

    Arguments that are ``Shards`` arrive as the local array, other arrays arrive whole, and
    anything else stays static. NNX modules may be arguments, or ``f`` itself: the state that they
    update reaches the caller. With no mesh, it just calls ``f``.

    Args:
        f: A function of local arrays. It may use the collectives, ours or lax's.
        axis_names: The mesh axes that are manual in ``f``, beside those of the ``Shards``. With
            no ``Shards``, the default is all.
        batch_axes: The mesh axes that ``BatchNorm`` takes statistics over. The default is all
            that its input varies over, but those that split its features.

    Example:
        >>> with jax.set_mesh(spmd.make_mesh(model=2)):
        ...     xs = spmd.full_to_shard(jnp.ones((1, 4)), jax.P(None, "model"))
        ...     ws = spmd.full_to_shard(jnp.ones((4, 3)), jax.P("model"))
        ...     ys = spmd.per_shard(lambda x, w: spmd.all_reduce(x @ w, "model"))(xs, ws)
        ...     print(spmd.shard_to_full(ys, jax.P()))
        [[4. 4. 4.]]
    """
    if not callable(f):
        raise TypeError(f"f is {f!r}. Pass a function, as in per_shard(f)(shards).")

    def mapped(*args: Any, **kwargs: Any) -> Any:
        call = _Call(f, args, kwargs)
        call.values = [jnp.asarray(x) if isinstance(x, np.ndarray) else x for x in call.values]
        return call.run(_region_for(call, axis_names, batch_axes))

    return mapped


def takes_shards(function: Function) -> Function:
    """Lets a function of arrays, or a layer's method, take ``Shards`` too."""

    @wraps(function)
    def lifted(*args: Any, **kwargs: Any) -> Any:
        # A layer is first, and holds no Shards. Walking it would slow every plain call.
        searched = args[1:] if args and callable(args[0]) else args
        if not any(map(is_shards, jax.tree.leaves((searched, kwargs), is_shards))):
            return function(*args, **kwargs)
        call = _Call(function, args, kwargs)
        call.values = [np.asarray(x) if _may_be_geometry(x) else x for x in call.values]
        return call.run(common_region(call.shards))

    return cast(Function, lifted)


def _may_be_geometry(x: Any) -> bool:
    """Strides and the like must stay constants."""
    if not isinstance(x, jax.Array) or isinstance(x, jax.core.Tracer):
        return False
    integers = jnp.issubdtype(x.dtype, jnp.integer) and not x.weak_type
    return integers and x.ndim <= 2 and x.is_fully_replicated


def _region_for(call: "_Call", axis_names: Any, batch_axes: Any) -> Region:
    if call.shards:
        region = common_region(call.shards)
    else:
        mesh = mesh_in_force(*(x for x in call.values if isinstance(x, jax.Array)))
        region = Region(mesh, free_axes(mesh) if axis_names is None else frozenset())
    if region.mesh.empty:
        return region
    if axis_names is not None:
        names = (axis_names,) if isinstance(axis_names, str) else tuple(axis_names)
        check_known("axis_names", axis_names, names, region.mesh)
        region = replace(region, manual=region.manual | free_axes(region.mesh).intersection(names))
    if batch_axes is not None:
        check_known("batch_axes", batch_axes, as_names(batch_axes), region.mesh)
        region = replace(region, batch_axes=as_names(batch_axes))
    return region


def is_variable(x: Any) -> bool:
    return hasattr(type(x), "set_raw_value")


class _Call:
    """A call taken apart into plain values and the variables of its modules.

    A module may lay its variables out with a method ``variable_specs``, which yields
    ``(variable, spec)``. An outer module overrules an inner one. The rest are replicated.
    """

    def __init__(self, f: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._given = (f, args, kwargs)
        self._specs: dict[int, jax.P] = {}
        self._leaves, self._structure = jax.tree.flatten(self._given, self._visit)
        # One that modules share stays shared.
        self._variables: dict[int, Variable] = {id(x): x for x in self._leaves if is_variable(x)}
        self.values = [x for x in self._leaves if not is_variable(x)]
        held = jax.tree.leaves(list(self._variables.values()), is_shards)
        self.shards = list(filter(is_shards, (*self.values, *held)))

    def _visit(self, node: Any) -> bool:
        if hasattr(type(node), "variable_specs"):
            for variable, spec in node.variable_specs():
                self._specs.setdefault(id(variable), spec)
        return is_shards(node) or is_variable(node)

    def run(self, region: Region) -> Any:
        if not region.manual and not self.shards:
            f, args, kwargs = self._given
            if not region.mesh.empty:  # every axis is manual already
                return f(*args, **kwargs)
            with inside(region):
                return f(*args, **kwargs)
        state = {key: self._split(key, region) for key in self._variables}
        leaves, structure = jax.tree.flatten((self.values, state), is_shards)
        result, updates = on_each_device(
            lambda local: self._locally(*jax.tree.unflatten(structure, local)), leaves, region
        )
        whole = {key: self._joined(key, value, region) for key, value in updates.items()}
        for key, value in whole.items():
            self._variables[key].set_raw_value(value)
        return result

    def _spec(self, key: int, region: Region) -> jax.P:
        spec = self._specs.get(key, jax.P())
        for x in jax.tree.leaves(self._variables[key]):
            check_spec(f"The spec of {self._name(key)}", spec, np.shape(x), region.mesh)
        return only(spec, region.manual)

    def _split(self, key: int, region: Region) -> Any:
        value = self._variables[key].get_raw_value()
        if (
            is_shards(value)
            or key not in self._specs
            or not spec_axes(spec := self._spec(key, region))
        ):
            return value
        for x in jax.tree.leaves(value):
            for size, entry in zip(x.shape, spec, strict=False):
                if size % (ways := device_count(region.mesh, entry)):
                    raise ValueError(
                        f"{self._name(key)} has shape {x.shape}, which {spec} splits unevenly "
                        f"over {ways} devices. Make that size a multiple of {ways}."
                    )
        with jax.sharding.use_abstract_mesh(region.mesh):
            return full_to_shard(value, spec, axis_names=region.manual)

    def _locally(self, values: Iterable[Any], state: dict[int, Any]) -> Any:
        """Calls the function on copies, and returns its result and what it wrote."""
        copies = {
            key: jax.tree.unflatten(
                jax.tree.structure(variable, is_shards), jax.tree.leaves(state[key])
            )
            for key, variable in self._variables.items()
        }
        before = {key: jax.tree.leaves(copy) for key, copy in copies.items()}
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
        return result, {
            key: copy.get_raw_value()
            for key, copy in copies.items()
            if list(map(id, jax.tree.leaves(copy))) != list(map(id, before[key]))
        }

    def _joined(self, key: int, value: Any, region: Region) -> Any:
        if is_shards(self._variables[key].get_raw_value()):
            return value
        spec = self._spec(key, region) if key in self._specs else jax.P()

        def join(x: Shards) -> jax.Array:
            x = without_lone_axes(x)
            if strays := [axis for axis in x.axes if axis not in spec_axes(spec)]:
                raise ValueError(
                    f"Per-shard code gave {self._name(key)} a value that differs along mesh axes "
                    f"{strays}, but it is one array for all devices. Reduce it with "
                    "spmd.all_reduce. Our BatchNorm does so; stock Flax's does not."
                )
            with jax.sharding.use_abstract_mesh(region.mesh):
                return to_full(Shards(x.stacked, x.axes, replace(x.region, cuts=())), spec)

        return jax.tree.map(join, value, is_leaf=is_shards)

    def _name(self, key: int) -> str:
        found = jax.tree.leaves_with_path(self._given, is_variable)
        return next(_spelled(path) for path, x in found if id(x) == key)


def _spelled(path: Any) -> str:
    """A variable's path within its module."""
    within = path[1:] if path[0].idx == 0 else path[2:]
    return repr(jax.tree_util.keystr(within, simple=True, separator="."))

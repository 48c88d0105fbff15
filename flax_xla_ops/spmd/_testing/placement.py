"""Moving arrays, and the functions that refer to them, from a mesh to one device."""

import contextlib
import functools
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from flax_xla_ops._core.pytrees import map_leaves
from flax_xla_ops.spmd._report.report import library_paths


class Transplant:
    """Copies functions, with ``single`` wherever they refer to ``mesh`` or to arrays on it.

    Even a ``shard_map`` that was given no mesh keeps the one of its first call.
    """

    def __init__(self, mesh: Mesh, single: Mesh) -> None:
        self.mesh, self.single = mesh, single
        self.copies: dict[int, tuple[Any, Any]] = {}

    def tree(self, tree: Any) -> Any:
        return map_leaves(lambda _, x: self._once(x), tree)

    def _once(self, x: Any) -> Any:
        if id(x) not in self.copies:
            self.copies[id(x)] = x, x  # a function may refer to itself
            self.copies[id(x)] = self._leaf(x), x
        return self.copies[id(x)][0]

    def _leaf(self, x: Any) -> Any:
        match x:
            case Mesh() if x == self.mesh:
                return self.single
            case AbstractMesh() if x == self.mesh.abstract_mesh:
                return self.single.abstract_mesh
            case jax.NamedSharding():
                return x.update(mesh=self._once(x.mesh))
            case jax.Array():
                return moved(x, self.single)
            case functools.partial():
                return functools.partial(*self.tree((x.func, *x.args)), **self.tree(x.keywords))
            case MethodType():
                return MethodType(*self.tree((x.__func__, x.__self__)))
            case FunctionType():
                return self._function(x)
        inner = getattr(x, "__wrapped__", None) if isinstance(x, jax.stages.Wrapped) else None
        # Without its jit, a function loses any shardings that name the mesh.
        return x if inner is None else self._once(inner)

    def _function(self, f: FunctionType) -> FunctionType:
        scope = f.__globals__
        if not f.__code__.co_filename.startswith(library_paths()):
            used = (name for name in _global_names(f.__code__) if name in scope)
            scope = scope | {name: self._held(scope[name]) for name in used}
        cells = tuple(
            cell if cell == CellType() else CellType(self._held(cell.cell_contents))
            for cell in f.__closure__ or ()
        )
        copy = FunctionType(f.__code__, scope, f.__name__, self._held(f.__defaults__), cells)
        copy.__kwdefaults__ = self._held(f.__kwdefaults__)
        vars(copy).update(vars(f))
        return copy

    def _held(self, value: Any) -> Any:
        """``value`` itself where nothing in it changes, since its identity may matter."""
        with contextlib.suppress(TypeError, ValueError):  # not every dict is a pytree
            if any(self._once(x) is not x for x in jax.tree.leaves(value)):
                return self.tree(value)
        return value


def _global_names(code: CodeType) -> list[str]:
    nested = (_global_names(c) for c in code.co_consts if isinstance(c, CodeType))
    return [*code.co_names, *(name for names in nested for name in names)]


def mesh_of(x: Any) -> Mesh | None:
    mesh = getattr(getattr(x, "sharding", None), "mesh", None)
    return mesh if isinstance(mesh, Mesh) else None


def moved(x: Any, mesh: Mesh) -> Any:
    """``x`` on ``mesh``, with the spec that it has, since Explicit axes are part of its type."""
    if not isinstance(x, jax.Array) or not x.committed:
        return x
    own = mesh_of(x)
    if own is not None and own.size == mesh.size:
        return x
    layout: Any = x.sharding
    spec = layout.spec if own is not None and own.axis_names == mesh.axis_names else jax.P()
    local, target = replicated(x), jax.NamedSharding(mesh, spec)
    with jax.set_mesh(mesh):
        if target.is_fully_addressable:
            return jax.device_put(local, target)
        return jax.make_array_from_process_local_data(target, np.asarray(local), x.shape)


def replicated(x: jax.Array) -> jax.Array:
    """``x``, such that this process can read all of it."""
    mesh = mesh_of(x)
    if x.is_fully_addressable or mesh is None:
        return x
    with jax.set_mesh(mesh):
        return jax.jit(_identity, out_shardings=jax.P())(x).addressable_data(0)


def _identity(x: jax.Array) -> jax.Array:
    return x

"""The mesh axes that the models know, and how batches and parameters lie on them."""

import math
from collections.abc import Iterable
from typing import Any, TypeVar

import jax
from jax.sharding import AbstractMesh, Mesh

from flax_xla_ops import nnx, spmd

DATA = "data"
"""Splits the batch."""
FSDP = "fsdp"
"""Splits the batch, and every parameter too."""
MODEL = "model"
"""Splits the features, or a transformer's heads."""
STAGE = "stage"
"""Splits the layers, which run as a pipeline."""
HEIGHT = "height"
"""Splits each image's rows."""

AnyMesh = Mesh | AbstractMesh
Module = TypeVar("Module", bound=nnx.Module)


def mesh_axis_size(mesh: AnyMesh, *names: str) -> int:
    """How many ways these axes split an array. An absent axis counts as one."""
    return math.prod(mesh.shape.get(name, 1) for name in names)


def sharded_axes(mesh: AnyMesh, *names: str) -> tuple[str, ...]:
    """Those of these axes along which the mesh has several devices."""
    return tuple(name for name in names if mesh_axis_size(mesh, name) > 1)


def batch_axes(mesh: AnyMesh) -> tuple[str, ...]:
    """The axes that split the batch."""
    # With fsdp second, XLA miscompiles products with a kernel split over both fsdp and model.
    return sharded_axes(mesh, FSDP, DATA)


def batch_spec(mesh: AnyMesh) -> jax.P:
    """The spec of an input whose first dimension is the batch.

    Examples:
        >>> from flax_xla_ops.models import batch_spec
        >>> batch_spec(spmd.make_mesh(data=2, fsdp=2, model=2))[0]
        ('fsdp', 'data')
    """
    return jax.P(batch_axes(mesh) or None)


def even_spec(mesh: AnyMesh, shape: tuple[int, ...], entries: Iterable[Any]) -> jax.P:
    """The spec of ``entries``, less any axis that is absent or would split ``shape`` unevenly."""
    return _spec(_even_axes(mesh, shape, entries))


def shard_batch(x: jax.Array, *inner: str | None) -> jax.Array:
    """Has XLA split the batch, and the next dimensions over ``inner``, where that is even."""
    mesh = jax.sharding.get_abstract_mesh()
    return spmd.shard(x, even_spec(mesh, x.shape, [batch_axes(mesh), *inner]))


def select_mesh(model: Any) -> AbstractMesh:
    """The mesh in force, which may be empty. Raises if ``model.mesh_axes`` cannot use it."""
    mesh, name = jax.sharding.get_abstract_mesh(), type(model).__name__
    for axis in sharded_axes(mesh, *mesh.axis_names):
        if axis not in model.mesh_axes:
            raise ValueError(
                f"The mesh has an axis {axis!r}, which {name} cannot use. "
                f"Choose among {', '.join(model.mesh_axes)}."
            )
    if mesh.explicit_axes:
        raise ValueError(
            f"The mesh axes {mesh.explicit_axes} are Explicit, but {name} needs Auto ones. "
            "Make the mesh with spmd.make_mesh."
        )
    return mesh


def param_specs(model: nnx.Module, mesh: AnyMesh) -> nnx.State:
    """A spec for each array of ``nnx.state(model, nnx.Param)``. The model may be abstract.

    A parameter lies as its module's ``variable_specs`` or its own ``out_sharding`` says. Failing
    those, ``model`` splits its last dimension. Then ``fsdp`` splits the largest that is left.
    An axis that is absent, or that would split unevenly, is left out.

    Examples:
        >>> from flax_xla_ops.models import param_specs
        >>> layer = nnx.eval_shape(lambda: nnx.Linear(8, 4, rngs=nnx.Rngs(0)))
        >>> tuple(param_specs(layer, spmd.make_mesh(fsdp=2, model=2))["kernel"].get_value())
        ('fsdp', 'model')
    """
    asked = _asked_for(model)

    def spec_of(variable: nnx.Variable, x: Any) -> jax.P:
        by_features = [*[None] * (x.ndim - 1), MODEL]
        axes = _even_axes(mesh, x.shape, asked.get(id(variable), by_features))
        return _spec(_fully_sharded(mesh, x.shape, axes))

    return jax.tree.map(
        lambda variable: jax.tree.map(lambda x: spec_of(variable, x), variable),
        nnx.state(model, nnx.Param),
        is_leaf=lambda node: isinstance(node, nnx.Variable),
    )


def shard_params(model: nnx.Module) -> None:
    """Lays the parameters out on the mesh in force, by ``param_specs``.

    Build the model and call this in one ``jax.jit``, and no device holds all of a split array.
    """
    specs = param_specs(model, jax.sharding.get_abstract_mesh())
    nnx.update(model, jax.tree.map(spmd.shard, nnx.state(model, nnx.Param), specs))


def all_gather_params(module: Module) -> Module:
    """A copy to compute with, whose parameters are whole along ``fsdp``.

    Left to choose, XLA would sometimes move the activations instead. State that the copy updates
    does not reach ``module``.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if not sharded_axes(mesh, FSDP):
        return module
    stored, used = (param_specs(module, each) for each in (mesh, _without(mesh, FSDP)))
    copy = nnx.clone(module)
    nnx.update(copy, jax.tree.map(spmd.shard, nnx.state(copy, nnx.Param), used, stored))
    return copy


def _without(mesh: AbstractMesh, axis: str) -> AbstractMesh:
    sizes = {**mesh.shape, axis: 1}
    return AbstractMesh(tuple(sizes.values()), tuple(sizes))


def _asked_for(model: nnx.Module) -> dict[int, jax.P]:
    """The specs that a model states, by each variable's ``id``. The outermost module wins."""
    specs = {}
    for _, node in sorted(nnx.iter_graph(model), key=lambda found: -len(found[0])):
        if isinstance(node, nnx.Param) and node.has_metadata("out_sharding"):
            specs[id(node)] = nnx.get_partition_spec(node).get_value()
        elif hasattr(type(node), "variable_specs"):
            specs |= {id(variable): spec for variable, spec in node.variable_specs()}
    return specs


def _even_axes(mesh: AnyMesh, shape: tuple[int, ...], entries: Iterable[Any]) -> list[Any]:
    """For each dimension, a tuple of the axes in its entry that split it evenly."""
    axes: list[tuple[str, ...]] = [()] * len(shape)
    for dim, entry in zip(range(len(shape)), entries, strict=False):
        for name in sharded_axes(mesh, *(entry if isinstance(entry, tuple) else [entry])):
            if shape[dim] % mesh_axis_size(mesh, *axes[dim], name) == 0:
                axes[dim] += (name,)
    return axes


def _fully_sharded(mesh: AnyMesh, shape: tuple[int, ...], axes: list[Any]) -> list[Any]:
    local = [size // mesh_axis_size(mesh, *names) for size, names in zip(shape, axes, strict=True)]
    even = [dim for dim, size in enumerate(local) if size % mesh_axis_size(mesh, FSDP) == 0]
    if not even or any(FSDP in names for names in axes):
        return axes
    largest = max(even, key=local.__getitem__)
    return [*axes[:largest], axes[largest] + sharded_axes(mesh, FSDP), *axes[largest + 1 :]]


def _spec(axes: Iterable[tuple[str, ...]]) -> jax.P:
    return jax.P(*(names or None for names in axes))

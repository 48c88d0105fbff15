"""The mesh axes that the models use, and how batches and parameters are sharded over them."""

import math
from collections.abc import Iterable
from typing import Protocol, TypeVar

import jax
from jax.sharding import AbstractMesh

from flax_xla_ops import nnx, spmd
from flax_xla_ops._core.specs import spec_from_axes
from flax_xla_ops._core.types import AnyMesh, Shape, SpecEntry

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

Module = TypeVar("Module", bound=nnx.Module)
_AxesPerDim = list[tuple[str, ...]]


class _HasMeshAxes(Protocol):
    mesh_axes: tuple[str, ...]


def mesh_axis_size(mesh: AnyMesh, *names: str) -> int:
    """Returns the product of the sizes of the named axes. An absent axis has size 1."""
    return math.prod(mesh.shape.get(name, 1) for name in names)


def nontrivial_axes(mesh: AnyMesh, *names: str) -> tuple[str, ...]:
    """Returns those of the named axes that have more than one device."""
    return tuple(name for name in names if mesh_axis_size(mesh, name) > 1)


def batch_axes(mesh: AnyMesh) -> tuple[str, ...]:
    """Returns the mesh axes that split the batch."""
    # With fsdp second, XLA miscompiles matmuls with a kernel split over both fsdp and model.
    return nontrivial_axes(mesh, FSDP, DATA)


def batch_spec(mesh: AnyMesh) -> jax.P:
    """Returns the spec of an input whose first dimension is the batch.

    Args:
        mesh: The mesh that the model runs on.

    Returns:
        A spec that splits the first dimension over ``fsdp`` and then ``data``, where the mesh has
        them. In the other order, XLA miscompiles some matmuls.

    Examples:
        >>> from flax_xla_ops.models import batch_spec
        >>> batch_spec(spmd.make_mesh(data=2, fsdp=2, model=2))[0]
        ('fsdp', 'data')
    """
    return jax.P(batch_axes(mesh) or None)


def make_even_spec(mesh: AnyMesh, shape: Shape, entries: Iterable[SpecEntry]) -> jax.P:
    """Returns ``P(*entries)`` without the axes that are absent or split ``shape`` unevenly."""
    return spec_from_axes(_keep_even_axes(mesh, shape, entries))


def shard_batch(x: jax.Array, *inner_axes: str | None) -> jax.Array:
    """Shards the batch, and the next dimensions over ``inner_axes``, where they split evenly."""
    mesh = jax.sharding.get_abstract_mesh()
    return spmd.shard(x, make_even_spec(mesh, x.shape, [batch_axes(mesh), *inner_axes]))


def get_mesh_for(model: _HasMeshAxes) -> AbstractMesh:
    """Returns the current mesh, which may be empty. Raises unless it suits ``model.mesh_axes``."""
    mesh, name = jax.sharding.get_abstract_mesh(), type(model).__name__
    for axis in nontrivial_axes(mesh, *mesh.axis_names):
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
    """Chooses how to shard each parameter of a model.

    A parameter is sharded as its module's ``variable_specs`` or its own ``out_sharding`` says.
    Failing those, the ``model`` axis splits its last dimension. Then ``fsdp`` splits the dimension
    that is largest on a device. An axis that is absent, or that would split unevenly, is left out.

    Args:
        model: Any NNX module, which may be abstract.
        mesh: The mesh to shard over.

    Returns:
        ``nnx.state(model, nnx.Param)``, with a spec in place of each array.

    Examples:
        >>> from flax_xla_ops.models import param_specs
        >>> layer = nnx.eval_shape(lambda: nnx.Linear(8, 4, rngs=nnx.Rngs(0)))
        >>> tuple(param_specs(layer, spmd.make_mesh(fsdp=2, model=2))["kernel"].get_value())
        ('fsdp', 'model')
    """
    declared = _collect_declared_specs(model)

    def choose_spec(variable: nnx.Variable, x: jax.Array | jax.ShapeDtypeStruct) -> jax.P:
        default = [*[None] * (x.ndim - 1), MODEL]
        axes = _keep_even_axes(mesh, x.shape, declared.get(id(variable), default))
        return spec_from_axes(_add_fsdp_axis(mesh, x.shape, axes))

    return jax.tree.map(
        lambda variable: jax.tree.map(lambda x: choose_spec(variable, x), variable),
        nnx.state(model, nnx.Param),
        is_leaf=lambda node: isinstance(node, nnx.Variable),
    )


def shard_params(model: nnx.Module) -> None:
    """Shards a model's parameters over the current mesh, as ``param_specs`` chooses.

    If one ``jax.jit`` both builds the model and calls this, no device ever holds a sharded
    parameter in full.

    Args:
        model: Any NNX module. It is updated in place.

    Examples:
        >>> from flax_xla_ops.models import shard_params
        >>> layer = nnx.Linear(8, 4, rngs=nnx.Rngs(0))
        >>> with jax.set_mesh(spmd.make_mesh(fsdp=2, model=2)):
        ...     shard_params(layer)
        >>> layer.kernel[...].addressable_shards[0].data.shape
        (4, 2)
    """
    specs = param_specs(model, jax.sharding.get_abstract_mesh())
    nnx.update(model, jax.tree.map(spmd.shard, nnx.state(model, nnx.Param), specs))


def all_gather_params(module: Module) -> Module:
    """Returns a copy of ``module`` whose parameters are gathered over ``fsdp``.

    Otherwise XLA would sometimes move the activations instead. State that the copy updates does not
    reach ``module``.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if not nontrivial_axes(mesh, FSDP):
        return module
    stored = param_specs(module, mesh)
    gathered = param_specs(module, _collapse_axis(mesh, FSDP))
    copy = nnx.clone(module)
    nnx.update(copy, jax.tree.map(spmd.shard, nnx.state(copy, nnx.Param), gathered, stored))
    return copy


def _collapse_axis(mesh: AbstractMesh, axis: str) -> AbstractMesh:
    """Returns the mesh with ``axis`` reduced to size 1."""
    sizes = {**mesh.shape, axis: 1}
    return AbstractMesh(tuple(sizes.values()), tuple(sizes))


def _collect_declared_specs(model: nnx.Module) -> dict[int, jax.P]:
    """Returns the specs that the model declares, by variable ``id``. The outermost module wins."""
    specs = {}
    for _, node in sorted(nnx.iter_graph(model), key=lambda item: -len(item[0])):
        if isinstance(node, nnx.Param) and node.has_metadata("out_sharding"):
            specs[id(node)] = nnx.get_partition_spec(node).get_value()
        elif hasattr(type(node), "variable_specs"):
            specs |= {id(variable): spec for variable, spec in node.variable_specs()}
    return specs


def _keep_even_axes(mesh: AnyMesh, shape: Shape, entries: Iterable[SpecEntry]) -> _AxesPerDim:
    """Returns, for each dimension, the axes in its entry that split it evenly."""
    axes: _AxesPerDim = [()] * len(shape)
    for dim, entry in zip(range(len(shape)), entries, strict=False):
        for name in nontrivial_axes(mesh, *(entry if isinstance(entry, tuple) else [entry])):
            if shape[dim] % mesh_axis_size(mesh, *axes[dim], name) == 0:
                axes[dim] += (name,)
    return axes


def _add_fsdp_axis(mesh: AnyMesh, shape: Shape, axes: _AxesPerDim) -> _AxesPerDim:
    """Adds ``fsdp``, if it is unused, to the largest local dimension that it splits evenly."""
    local = [size // mesh_axis_size(mesh, *names) for size, names in zip(shape, axes, strict=True)]
    even = [dim for dim, size in enumerate(local) if size % mesh_axis_size(mesh, FSDP) == 0]
    if not even or any(FSDP in names for names in axes):
        return axes
    largest = max(even, key=local.__getitem__)
    return [*axes[:largest], axes[largest] + nontrivial_axes(mesh, FSDP), *axes[largest + 1 :]]

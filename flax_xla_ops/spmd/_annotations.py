"""One sharding annotation for both Auto and Explicit axes."""

from collections.abc import Sequence
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.sharding import AbstractMesh

from flax_xla_ops._core import compat
from flax_xla_ops._core.manual_axes import unbound_mesh_axes
from flax_xla_ops._core.meshes import put_on_mesh, resolve_mesh
from flax_xla_ops._core.specs import check_is_spec, check_spec, count_shards, filter_spec
from flax_xla_ops._core.types import Shape
from flax_xla_ops.spmd._shards.per_shard import takes_shards

Tree = TypeVar("Tree")


@takes_shards
def shard(x: Tree, spec: jax.P, grad_spec: jax.P | None = None) -> Tree:
    """Shards ``x`` over the mesh as ``spec`` says. With no mesh it does nothing.

    It is a sharding constraint on Auto axes and a reshard on Explicit ones. The mesh is the
    current one, or else that of ``x``. Axes that an enclosing ``shard_map`` has made manual are
    ignored.

    Args:
        x: An array, or a pytree of arrays that all get the same ``spec``.
        spec: For each leading dimension, the mesh axes that split it.
        grad_spec: The sharding of the gradient that flows back through here. The default is
            ``spec``. It affects only Auto axes: on Explicit axes the sharding is part of the type,
            so a gradient is always sharded like its value.

    Returns:
        ``x``, with the same values and the new sharding.

    Raises:
        ValueError: If a spec names an unknown axis, is longer than an array's rank, or
            splits a dimension unevenly, which JAX would silently replicate.

    Examples:
        >>> with jax.set_mesh(spmd.make_mesh(data=4)):
        ...     x = spmd.shard(jnp.ones((8, 3)), jax.P("data"))
        >>> x.addressable_shards[0].data.shape
        (2, 3)
    """
    specs = {"spec": spec} if grad_spec is None else {"spec": spec, "grad_spec": grad_spec}
    for name, value in specs.items():
        check_is_spec(name, value)

    def shard_leaf(leaf: jax.Array) -> jax.Array:
        mesh = resolve_mesh(leaf)
        if mesh.empty:
            return leaf
        for name, value in specs.items():
            _check_even_split(name, value, jnp.shape(leaf), mesh)
        return _annotate(put_on_mesh(leaf), spec, spec if grad_spec is None else grad_spec, mesh)

    return jax.tree.map(shard_leaf, x)


def _check_even_split(name: str, spec: jax.P, shape: Shape, mesh: AbstractMesh) -> None:
    check_spec(name, spec, shape, mesh)
    for dim, entry in enumerate(filter_spec(spec, unbound_mesh_axes(mesh))):
        if shape[dim] % (num_shards := count_shards(mesh, entry)) != 0:
            raise ValueError(
                f"{name} is {spec}, which splits dimension {dim} of shape {shape} over "
                f"{num_shards} devices. Pad that uneven dimension to a multiple of {num_shards}."
            )


@partial(jax.jit, static_argnums=(1, 2, 3))
def _annotate(x: jax.Array, spec: jax.P, grad_spec: jax.P, mesh: AbstractMesh) -> jax.Array:
    """Reshards ``x`` over the Explicit axes, and constrains it over the Auto axes."""
    if mesh.explicit_axes:
        entries = zip(
            filter_spec(spec, mesh.explicit_axes), jax.typeof(x).sharding.spec, strict=False
        )
        target = jax.P(*(old if new is jax.P.UNCONSTRAINED else new for new, old in entries))
        x = jax.reshard(x, jax.NamedSharding(mesh, target))
    if not mesh.auto_axes:
        return x
    value, gradient = (
        jax.NamedSharding(mesh, filter_spec(s, mesh.auto_axes)) for s in (spec, grad_spec)
    )
    if value == gradient:
        return lax.with_sharding_constraint(x, value)
    return _constrain_p.bind(x, value=value, gradient=gradient)


def _constrain(x: jax.Array, *, value: jax.NamedSharding, gradient: jax.NamedSharding) -> jax.Array:
    return lax.with_sharding_constraint(x, value)


def _constrain_transpose(
    cotangent: jax.Array,
    _: compat.UndefinedPrimal,
    *,
    value: jax.NamedSharding,
    gradient: jax.NamedSharding,
) -> list[jax.Array]:
    return [_constrain_p.bind(cotangent, value=gradient, gradient=value)]


def _constrain_batch(
    axis: compat.BatchAxis,
    operands: Sequence[jax.Array],
    dims: Sequence[int | None],
    **shardings: jax.NamedSharding,
) -> tuple[jax.Array, int | None]:
    (x,), (dim,) = operands, dims
    if dim is None:
        return _constrain_p.bind(x, **shardings), None
    leading = axis.spmd_name or jax.P.UNCONSTRAINED
    batched = {name: s.update(spec=jax.P(leading, *s.spec)) for name, s in shardings.items()}
    return _constrain_p.bind(jnp.moveaxis(x, dim, 0), **batched), 0


# A sharding constraint whose transpose constrains to another sharding. It is a linear primitive
# because a custom_vjp would not support forward mode.
_constrain_p = Primitive("shard")
_constrain_p.def_impl(_constrain)
_constrain_p.def_abstract_eval(
    lambda x, value, gradient: x.update(sharding=x.sharding.update(mesh=value.mesh))
)
compat.deflinear2(_constrain_p, _constrain_transpose)
compat.fancy_primitive_batchers[_constrain_p] = _constrain_batch
compat.register_lowering(_constrain_p, compat.lower_fun(_constrain, multiple_results=False))

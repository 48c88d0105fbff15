"""``shard``: one sharding annotation for Auto and Explicit axes."""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh

from flax_xla_ops._core.manual_axes import free_axes
from flax_xla_ops._core.meshes import put_on_mesh, resolve_mesh
from flax_xla_ops._core.specs import check_is_spec, check_spec, count_shards, filter_spec
from flax_xla_ops.spmd._shards.per_shard import takes_shards

Tree = TypeVar("Tree")


@takes_shards
def shard(x: Tree, spec: jax.P, grad_spec: jax.P | None = None) -> Tree:
    """Lays ``x`` out over the mesh as ``spec`` says. With no mesh it does nothing.

    The mesh is JAX's current one, else the one that ``x`` lies on. Axes that an
    enclosing ``shard_map`` has already split are ignored.

    Args:
        x: An array, or a pytree of arrays that all get the same ``spec``.
        spec: For each leading dimension, the mesh axes that split it.
        grad_spec: The layout of the gradient that flows back through here; by default
            ``spec``. It steers Auto axes. Along Explicit axes the layout is part of the
            type, so a gradient always lies as its value does.

    Raises:
        ValueError: If a spec names an unknown axis, is longer than an array's rank, or
            splits a dimension unevenly, for which JAX would silently replicate it.

    Examples:
        >>> with jax.set_mesh(spmd.make_mesh(data=4)):
        ...     x = spmd.shard(jnp.ones((8, 3)), jax.P("data"))
        >>> x.addressable_shards[0].data.shape
        (2, 3)
    """
    named = {"spec": spec} if grad_spec is None else {"spec": spec, "grad_spec": grad_spec}
    for name, given in named.items():
        check_is_spec(name, given)

    def annotate(leaf: Any) -> Any:
        mesh = resolve_mesh(leaf)
        if mesh.empty:
            return leaf
        for name, given in named.items():
            _check(name, given, jnp.shape(leaf), mesh)
        return _place(put_on_mesh(leaf), spec, spec if grad_spec is None else grad_spec, mesh)

    return jax.tree.map(annotate, x)


def _check(name: str, spec: jax.P, shape: tuple[int, ...], mesh: AbstractMesh) -> None:
    check_spec(name, spec, shape, mesh)
    for dim, entry in enumerate(filter_spec(spec, free_axes(mesh))):
        if shape[dim] % (ways := count_shards(mesh, entry)) != 0:
            raise ValueError(
                f"{name} is {spec}, which splits dimension {dim} of shape {shape} over "
                f"{ways} devices. Pad that uneven dimension to a multiple of {ways}."
            )


@partial(jax.jit, static_argnums=(1, 2, 3))
def _place(x: jax.Array, spec: jax.P, grad_spec: jax.P, mesh: AbstractMesh) -> jax.Array:
    if mesh.explicit_axes:
        entries = zip(
            filter_spec(spec, mesh.explicit_axes), jax.typeof(x).sharding.spec, strict=False
        )
        settled = jax.P(*(now if new is jax.P.UNCONSTRAINED else new for new, now in entries))
        x = jax.reshard(x, jax.NamedSharding(mesh, settled))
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


def _constrain_cotangent(cotangent: Any, _: Any, *, value: Any, gradient: Any) -> list[jax.Array]:
    return [_constrain_p.bind(cotangent, value=gradient, gradient=value)]


def _constrain_mapped(
    axis: Any, operands: Sequence[Any], dims: Sequence[int | None], **shardings: jax.NamedSharding
) -> tuple[jax.Array, int | None]:
    (x,), (dim,) = operands, dims
    if dim is None:
        return _constrain_p.bind(x, **shardings), None
    leading = axis.spmd_name or jax.P.UNCONSTRAINED
    longer = {k: s.update(spec=jax.P(leading, *s.spec)) for k, s in shardings.items()}
    return _constrain_p.bind(jnp.moveaxis(x, dim, 0), **longer), 0


# A constraint whose transpose is another one. Being linear, it keeps forward mode.
_constrain_p = Primitive("shard")
_constrain_p.def_impl(_constrain)
_constrain_p.def_abstract_eval(
    lambda x, value, gradient: x.update(sharding=x.sharding.update(mesh=value.mesh))
)
ad.deflinear2(_constrain_p, _constrain_cotangent)
batching.fancy_primitive_batchers[_constrain_p] = _constrain_mapped
mlir.register_lowering(_constrain_p, mlir.lower_fun(_constrain, multiple_results=False))

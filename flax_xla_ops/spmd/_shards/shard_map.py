"""Works around ``jax.shard_map`` bugs with size-1 axes, nesting and bfloat16."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from flax_xla_ops._core import compat
from flax_xla_ops._core.dtypes import is_low_precision, upcast
from flax_xla_ops._core.jaxprs import call_rewritten, get_avals, make_call_eqn
from flax_xla_ops._core.meshes import put_on_mesh
from flax_xla_ops._core.primitives.opaque_call import opaque_call
from flax_xla_ops._core.specs import axes_per_dim, count_shards, entry_axes, spec_from_axes
from flax_xla_ops._core.types import PyTree
from flax_xla_ops.spmd._shards.context import ShardContext


def safe_shard_map(
    body: Callable[..., Any], context: ShardContext, in_specs: Sequence[jax.P], out_specs: PyTree
) -> Callable[..., Any]:
    """Returns ``jax.shard_map(body)`` over the context's manual axes.

    Unlike ``jax.shard_map``, it reshards operands whose Explicit axes do not match ``in_specs``.
    """
    mesh = context.mesh
    if not context.manual:
        return body
    all_manual = context.manual.union(mesh.manual_axes)
    if count_shards(mesh, tuple(all_manual)) == 1 < mesh.size:
        # XLA fails on a sum over manual axes of size 1 while it partitions over other axes.
        body = partial(call_rewritten, partial(_drop_trivial_psum, all_manual), body)
        return partial(_bind_with_vmap, body, context.manual)
    is_nested = bool(mesh.manual_axes)
    if len(all_manual) < len(mesh.axis_names) or is_nested:
        body = partial(call_rewritten, _upcast_reduction, body)
    if is_nested:
        # opaque_call's gradient partially evaluates the body once. With a checkpoint, no
        # intermediate value has to cross between the two halves.
        body = jax.checkpoint(body, prevent_cse=False)
    mapped = jax.shard_map(
        body, mesh=mesh, in_specs=tuple(in_specs), out_specs=out_specs, axis_names=context.manual
    )

    def run(*operands: jax.Array) -> PyTree:
        with jax.sharding.use_abstract_mesh(mesh):
            resharded = map(partial(reshard_explicit, context=context), operands, in_specs)
            return opaque_call(mapped, *resharded) if is_nested else mapped(*resharded)

    return run


def reshard_explicit(x: jax.Array, spec: jax.P, context: ShardContext) -> jax.Array:
    """Reshards ``x`` to ``spec`` over the Explicit axes that ``context`` makes manual.

    Its sharding over all other axes is kept.
    """
    x, mesh = put_on_mesh(x), context.mesh
    if not mesh.explicit_axes:
        return x
    current = jax.typeof(x).sharding
    dim_axes = [
        (
            *(axis for axis in requested if axis in mesh.explicit_axes),
            *(axis for axis in entry_axes(entry) if axis not in context.manual),
        )
        for requested, entry in zip(axes_per_dim(spec, x.ndim), current.spec, strict=True)
    ]
    target = jax.NamedSharding(mesh, spec_from_axes(dim_axes))
    return x if current == target else jax.reshard(x, target)


def _bind_with_vmap(body: Callable[..., Any], axes: frozenset[str], *operands: jax.Array) -> PyTree:
    """Calls ``body`` with each of the size-1 ``axes`` bound by a ``vmap``, not a ``shard_map``."""
    if not axes:
        return body(*operands)
    axis = min(axes)
    inner = partial(_bind_with_vmap, body, axes - {axis}, *operands)
    return jax.tree.map(lambda y: y[0], jax.vmap(inner, axis_size=1, axis_name=axis)())


def _drop_trivial_psum(axes: frozenset[str], eqn: JaxprEqn) -> JaxprEqn | None:
    """Replaces a ``psum`` over the size-1 ``axes`` with a copy.

    Under ``vmap``, ``psum`` has no gradient for an operand that Explicit axes split.
    """
    if eqn.primitive is lax.psum_p and axes.issuperset(compat.get_psum_axes(eqn)):
        return make_call_eqn(jnp.copy, eqn)
    return None


def _upcast_reduction(eqn: JaxprEqn) -> JaxprEqn | None:
    """Rewrites a low-precision reduction over devices to run in float32.

    XLA's CPU backend aborts on a low-precision one unless every axis is manual.
    """
    if eqn.primitive.name == compat.SHARD_MAP:
        return eqn
    if eqn.primitive.name not in compat.DEVICE_REDUCTIONS:
        return None
    if not is_low_precision(dtype := get_avals(eqn.invars)[0].dtype):
        return None
    return make_call_eqn(lambda x: eqn.primitive.bind(upcast(x), **eqn.params).astype(dtype), eqn)

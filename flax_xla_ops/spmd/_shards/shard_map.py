"""``jax.shard_map``, for operands that lie anywhere and regions that it fails on."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from flax_xla_ops._core.dtypes import is_low_precision, upcast
from flax_xla_ops._core.jaxprs import call_rewritten, make_call_eqn
from flax_xla_ops._core.meshes import put_on_mesh
from flax_xla_ops._core.primitives.opaque_call import opaque_call
from flax_xla_ops._core.specs import axes_per_dim, count_shards, entry_axes, spec_from_axes
from flax_xla_ops.spmd._shards.context import ShardContext

# These reduce over devices, or their transposes do.
_REDUCING = {"psum_invariant", "pvary", "pmax", "pmin", "reduce_scatter", "all_gather"}


def safe_shard_map(
    local: Callable[..., Any], context: ShardContext, in_specs: Sequence[jax.P], out_specs: Any
) -> Callable[..., Any]:
    """Runs ``local`` on each device along the region's axes."""
    mesh = context.mesh
    if not context.manual:
        return local
    manual = context.manual.union(mesh.manual_axes)
    if count_shards(mesh, tuple(manual)) == 1 < mesh.size:
        return partial(
            _alone, partial(call_rewritten, partial(_no_sum, manual), local), context.manual
        )
    if len(manual) < len(mesh.axis_names) or mesh.manual_axes:
        local = partial(call_rewritten, _reducing_wide, local)
    if mesh.manual_axes:
        local = jax.checkpoint(local, prevent_cse=False)  # call_whole's gradient splits it once
    mapped = jax.shard_map(
        local, mesh=mesh, in_specs=tuple(in_specs), out_specs=out_specs, axis_names=context.manual
    )

    def run(*operands: jax.Array) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            placed = map(partial(reshard_explicit, context=context), operands, in_specs)
            return opaque_call(mapped, *placed) if mesh.manual_axes else mapped(*placed)

    return run


def _alone(local: Callable[..., Any], axes: frozenset[str], *operands: jax.Array) -> Any:
    """XLA fails on a sum over manual axes of one device while it partitions over others."""
    if not axes:
        return local(*operands)
    rest = partial(_alone, local, axes - {min(axes)}, *operands)
    return jax.tree.map(lambda y: y[0], jax.vmap(rest, axis_size=1, axis_name=min(axes))())


def _no_sum(axes: frozenset[str], eqn: JaxprEqn) -> JaxprEqn | None:
    """``vmap``'s sum has no gradient for an operand that Explicit axes split."""
    if eqn.primitive is lax.psum_p and axes.issuperset(eqn.params["axes"]):
        return make_call_eqn(jnp.copy, eqn)
    return None


def _reducing_wide(eqn: JaxprEqn) -> JaxprEqn | None:
    """XLA's CPU back end aborts on a narrow reduction unless every axis is manual."""
    if eqn.primitive.name == "shard_map":
        return eqn
    operands: list[Any] = eqn.invars
    if eqn.primitive.name not in _REDUCING or not is_low_precision(dtype := operands[0].aval.dtype):
        return None
    return make_call_eqn(lambda x: eqn.primitive.bind(upcast(x), **eqn.params).astype(dtype), eqn)


def reshard_explicit(x: jax.Array, spec: jax.P, context: ShardContext) -> jax.Array:
    """Along the region's Explicit axes, ``x`` as ``spec`` says. Along others, as it lies."""
    x, mesh = put_on_mesh(x), context.mesh
    if not mesh.explicit_axes:
        return x
    now = jax.typeof(x).sharding
    wanted = spec_from_axes(
        [
            (
                *(axis for axis in asked if axis in mesh.explicit_axes),
                *(axis for axis in entry_axes(entry) if axis not in context.manual),
            )
            for asked, entry in zip(axes_per_dim(spec, x.ndim), now.spec, strict=True)
        ]
    )
    placed = jax.NamedSharding(mesh, wanted)
    return x if now == placed else jax.reshard(x, placed)

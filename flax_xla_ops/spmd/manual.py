"""``jax.shard_map``, for operands that lie anywhere and regions that it fails on."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jax.sharding import AbstractMesh

from flax_xla_ops._core.dtypes import is_narrow, widened
from flax_xla_ops._core.indivisible import call_whole
from flax_xla_ops._core.jaxprs import call_rewritten, calling
from flax_xla_ops._core.mesh import axis_names, device_count
from flax_xla_ops._core.region import Region, is_bound
from flax_xla_ops.spmd.specs import by_dimension, spec_of

# These reduce over devices, or their transposes do.
_REDUCING = {"psum_invariant", "pvary", "pmax", "pmin", "reduce_scatter", "all_gather"}


def free_axes(mesh: AbstractMesh) -> frozenset[str]:
    """The axes that no enclosing per-shard code has taken."""
    return frozenset(mesh.axis_names).difference(taken_axes(mesh))


def taken_axes(mesh: AbstractMesh) -> tuple[str, ...]:
    """The manual axes, and those of one device that ``manually`` has bound without the mesh."""
    return tuple(
        axis
        for axis, size in mesh.shape.items()
        if axis in mesh.manual_axes or (size == 1 and is_bound(axis))
    )


def manually(
    local: Callable[..., Any], region: Region, in_specs: Sequence[jax.P], out_specs: Any
) -> Callable[..., Any]:
    """Runs ``local`` on each device along the region's axes."""
    mesh = region.mesh
    if not region.manual:
        return local
    manual = region.manual.union(mesh.manual_axes)
    if device_count(mesh, tuple(manual)) == 1 < mesh.size:
        return partial(
            _alone, partial(call_rewritten, partial(_no_sum, manual), local), region.manual
        )
    if len(manual) < len(mesh.axis_names) or mesh.manual_axes:
        local = partial(call_rewritten, _reducing_wide, local)
    if mesh.manual_axes:
        local = jax.checkpoint(local, prevent_cse=False)  # call_whole's gradient splits it once
    mapped = jax.shard_map(
        local, mesh=mesh, in_specs=tuple(in_specs), out_specs=out_specs, axis_names=region.manual
    )

    def run(*operands: jax.Array) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            placed = map(partial(laid_out, region=region), operands, in_specs)
            return call_whole(mapped, *placed) if mesh.manual_axes else mapped(*placed)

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
        return calling(jnp.copy, eqn)
    return None


def _reducing_wide(eqn: JaxprEqn) -> JaxprEqn | None:
    """XLA's CPU back end aborts on a narrow reduction unless every axis is manual."""
    if eqn.primitive.name == "shard_map":
        return eqn
    operands: list[Any] = eqn.invars
    if eqn.primitive.name not in _REDUCING or not is_narrow(dtype := operands[0].aval.dtype):
        return None
    return calling(lambda x: eqn.primitive.bind(widened(x), **eqn.params).astype(dtype), eqn)


def laid_out(x: jax.Array, spec: jax.P, region: Region) -> jax.Array:
    """Along the region's Explicit axes, ``x`` as ``spec`` says. Along others, as it lies."""
    x, mesh = movable(x), region.mesh
    if not mesh.explicit_axes:
        return x
    now = jax.typeof(x).sharding
    wanted = spec_of(
        [
            (
                *(axis for axis in asked if axis in mesh.explicit_axes),
                *(axis for axis in axis_names(entry) if axis not in region.manual),
            )
            for asked, entry in zip(by_dimension(spec, x.ndim), now.spec, strict=True)
        ]
    )
    placed = jax.NamedSharding(mesh, wanted)
    return x if now == placed else jax.reshard(x, placed)


def movable(x: Any) -> Any:
    """Puts on the mesh an array that is committed to one device, which ``jit`` would refuse."""
    concrete = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
    if concrete and x.committed and jax.typeof(x).sharding.mesh.empty:
        with jax.core.eval_context():
            return x if jax.sharding.get_mesh().empty else jax.device_put(x, jax.P())
    return x


def together(values: Sequence[Any]) -> list[Any]:
    """With no current mesh, puts eager arrays on the one that any of them lies on."""
    arrays = [x for x in values if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)]
    placed = [x for x in arrays if not jax.typeof(x).sharding.mesh.empty]
    if not placed or len(placed) == len(arrays) or not jax.sharding.get_abstract_mesh().empty:
        return list(values)
    unplaced = set(map(id, arrays)).difference(map(id, placed))
    everywhere = jax.NamedSharding(placed[0].sharding.mesh, jax.P())  # type: ignore[attr-defined]
    return [jax.device_put(x, everywhere) if id(x) in unplaced else x for x in values]

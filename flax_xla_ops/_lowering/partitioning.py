"""Lowers a primitive through an implementation in plain JAX, on one device or on a mesh.

An implementation is written for full arrays, and never sees Explicit shardings or ``shard_map``'s
types. How it runs depends on the mesh:

- With no Explicit axes, it is traced as it is, and XLA partitions it over any Auto axes.
- If Explicit axes shard only *parallel* dimensions, whose slices can be computed independently,
  it runs on each shard under ``shard_map``, as if on one device.
- Otherwise the Explicit axes become Auto, and XLA partitions it.

Each time, an ``AutoPartitioning`` tells it how finely XLA may still shard its arrays.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias, cast

import jax
from jax import lax
from jax.sharding import AbstractMesh

from flax_xla_ops._core import compat
from flax_xla_ops._core.meshes import resolve_mesh
from flax_xla_ops._core.specs import count_shards, entry_axes
from flax_xla_ops._core.types import Aval, PyTree


class AutoPartitioning(NamedTuple):
    """How finely XLA may shard an implementation's arrays over Auto axes.

    Which dimensions XLA will shard cannot be known while tracing.

    Attributes:
        devices: The number of devices that XLA partitions over.
        axis_size_lcm: The least common multiple of the axes' sizes. Any one axis divides it.
        has_several_axes: Whether several axes have more than one device, or might have.
    """

    devices: int = 1
    axis_size_lcm: int = 1
    has_several_axes: bool = False


UNPARTITIONED = AutoPartitioning()

Implementation: TypeAlias = Callable[..., PyTree]
"""``implementation(*operands, partitioning, **params)``, which computes a primitive's results."""

ParallelDim: TypeAlias = tuple[int | None, ...]
"""A dimension whose slices can be computed without communication.

It is given as its position in each operand and, last, in the result. ``None`` marks an operand
that lacks it, or a result that sums over it, which costs one ``psum`` at the end. The matmul
``[m, k] @ [k, n]`` has three: ``(0, None, 0)``, ``(1, 0, None)`` and ``(None, 1, 1)``.
"""

ParallelDims: TypeAlias = Callable[..., Iterable[ParallelDim]]
"""``parallel_dims(*operand_avals, **params)``, which lists a primitive's parallel dimensions."""


def no_parallel_dims(*_: Aval, **__: Any) -> Iterable[ParallelDim]:
    """Declares no parallel dimensions, which leaves all partitioning to XLA."""
    return ()


def make_lowering_rule(
    implementation: Implementation, parallel_dims: ParallelDims, multiple_results: bool = False
) -> Callable[..., Any]:
    """Returns the MLIR lowering rule that runs ``implementation``.

    Args:
        implementation: Computes the primitive in plain JAX.
        parallel_dims: Lists the primitive's parallel dimensions.
        multiple_results: Whether the primitive returns a list. All must be sharded alike.
    """

    def rule(ctx: compat.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
        avals = cast(list[Aval], [*ctx.avals_in, ctx.avals_out[0]])
        dims = parallel_dims(*ctx.avals_in, **params)
        num_devices = compat.count_partitioned_devices(ctx)
        run = adapt_to_mesh(partial(implementation, **params), avals, dims, num_devices)
        lower = compat.lower_fun(run, multiple_results=multiple_results)
        return lower(ctx.replace(avals_in=list(map(strip_vma, avals[:-1]))), *operands)

    return rule


def strip_vma(aval: Aval) -> Aval:
    """Drops the varying manual axes from ``aval``. Binding the primitive has checked them."""
    return Aval(aval.shape, aval.dtype, sharding=aval.sharding)


def adapt_to_mesh(
    implementation: Implementation,
    avals: Sequence[Aval],
    parallel_dims: Iterable[ParallelDim],
    devices: int,
) -> Callable[..., PyTree]:
    """Returns a function of the operands alone, which runs ``implementation`` on their mesh.

    Args:
        implementation: Takes the operands and ``partitioning``.
        avals: The type of each operand and, last, of the result.
        parallel_dims: The primitive's parallel dimensions.
        devices: The number of devices along the Auto and Explicit axes together.
    """
    run = partial(_call_with_partitioning, implementation, devices)
    mesh = next((aval.sharding.mesh for aval in avals if aval.sharding.mesh.explicit_axes), None)
    if mesh is None:
        return run

    axes, specs = mesh.explicit_axes, [aval.sharding.spec for aval in avals]
    sharded_dims = _find_sharded_dims(mesh, specs)
    # P(("a", "b")) and P(("b", "a")) shard the same dimension, but in different orders.
    entries = {entry_axes(entry) for spec in specs for entry in spec if entry}
    is_consistent = len(entries) == len(set(sharded_dims.values()))

    def run_on_shards(*shards: jax.Array) -> PyTree:
        auto_devices = devices // count_shards(mesh, axes)
        contracted_axes = tuple(axis for axis, dim in sharded_dims.items() if dim[-1] is None)
        result = _call_with_partitioning(implementation, auto_devices, *shards)
        return lax.psum(result, contracted_axes)

    if is_consistent and set(sharded_dims.values()) <= set(parallel_dims):
        partitioned = jax.shard_map(
            run_on_shards,
            in_specs=tuple(specs[:-1]),
            out_specs=specs[-1],
            axis_names=set(axes),
            check_vma=False,
        )
    else:
        partitioned = jax.sharding.auto_axes(run, axes=axes, out_sharding=specs[-1])

    def run_under_mesh(*operands: jax.Array) -> PyTree:
        with jax.sharding.use_abstract_mesh(mesh):
            return partitioned(*operands)

    return run_under_mesh


def _call_with_partitioning(
    implementation: Implementation, devices: int, *operands: jax.Array
) -> PyTree:
    """Calls ``implementation``, describing the Auto axes that hold these ``devices``."""
    mesh = resolve_mesh(*operands)
    sizes = [mesh.shape[axis] for axis in mesh.auto_axes]
    if math.prod(sizes) == devices:
        partitioning = AutoPartitioning(devices, math.lcm(*sizes), devices not in (1, *sizes))
    else:  # the operands' types do not show the mesh, so assume the worst
        partitioning = AutoPartitioning(devices, devices, devices > 1)
    return implementation(*operands, partitioning=partitioning)


def _find_sharded_dims(mesh: AbstractMesh, specs: Sequence[jax.P]) -> dict[str, ParallelDim]:
    """Maps each Explicit axis that ``specs`` use to the dimension that it shards in each."""
    dims = {axis: tuple(_find_dim(axis, spec) for spec in specs) for axis in mesh.explicit_axes}
    return {axis: dim for axis, dim in dims.items() if set(dim) != {None}}


def _find_dim(axis: str, spec: jax.P) -> int | None:
    return next((dim for dim, entry in enumerate(spec) if axis in entry_axes(entry)), None)

"""Lowers a primitive through plain JAX code, on one device or on a mesh.

An algorithm is written for whole arrays and is told how finely XLA may
split them. It never meets Explicit shardings or ``shard_map``'s types.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
from jax import lax
from jax.core import ShapedArray
from jax.interpreters import mlir

from flax_xla_ops._core.meshes import resolve_mesh
from flax_xla_ops._core.specs import count_shards, entry_axes


class AutoPartitioning(NamedTuple):
    """How finely XLA may split the arrays that an algorithm sees. It cannot know where."""

    devices: int = 1
    by_one_axis: int = 1
    """The least multiple of every mesh axis's size."""
    several_axes: bool = False
    """Also true if that cannot be told."""


UNPARTITIONED = AutoPartitioning()

Implementation: TypeAlias = Callable[..., Any]
"""``algorithm(*operands, split, **params)``."""

ParallelDim: TypeAlias = tuple[int | None, ...]
"""A dimension whose slices need nothing from each other.

It is given as its position in each operand and, last, in the result. ``None``
marks an operand that lacks it, or a result that sums over it.
"""

ParallelDims: TypeAlias = Callable[..., Iterable[ParallelDim]]
"""``lanes(*operand_types, **params)``."""


def no_parallel_dims(*_: Any, **__: Any) -> Iterable[ParallelDim]:
    return ()


def make_lowering_rule(
    algorithm: Implementation, parallel_dims: ParallelDims, multiple_results: bool = False
) -> Callable[..., Any]:
    """Returns the MLIR lowering rule that runs ``algorithm``.

    If it has ``multiple_results`` results, they are all split alike.
    """

    def rule(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
        types: list[Any] = [*ctx.avals_in, ctx.avals_out[0]]
        found = parallel_dims(*ctx.avals_in, **params)
        run = adapt_to_mesh(partial(algorithm, **params), types, found, _devices_left_to_xla(ctx))
        lower = mlir.lower_fun(run, multiple_results=multiple_results)
        return lower(ctx.replace(avals_in=list(map(strip_vma, types[:-1]))), *operands)

    return rule


def strip_vma(aval: Any) -> ShapedArray:
    """Forgets which manual axes a value varies over: binding the op checked that."""
    return ShapedArray(aval.shape, aval.dtype, sharding=aval.sharding)


def adapt_to_mesh(
    run: Implementation, types: Sequence[Any], parallel_dims: Iterable[ParallelDim], devices: int
) -> Callable[..., jax.Array]:
    """Fits ``run`` to the mesh in ``types``, which are its operands' and its result's."""
    meshes = [t.sharding.mesh for t in types if t.sharding.mesh.explicit_axes]
    if not meshes:
        return partial(_with_split, run, devices)
    specs = [t.sharding.spec for t in types]
    return _on_explicit_mesh(run, meshes[0], specs, list(parallel_dims), devices)


def _with_split(run: Implementation, devices: int, *operands: jax.Array) -> jax.Array:
    mesh = resolve_mesh(*operands)
    sizes = [mesh.shape[name] for name in mesh.auto_axes]
    if math.prod(sizes) == devices:
        partitioning = AutoPartitioning(devices, math.lcm(*sizes), devices not in (1, *sizes))
    else:  # the operands' types do not show the mesh
        partitioning = AutoPartitioning(devices, devices, devices > 1)
    return run(*operands, partitioning=partitioning)


def _devices_left_to_xla(ctx: mlir.LoweringRuleContext) -> int:
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        manual = count_shards(context.mesh, tuple(context.manual_axes))
        return context.mesh.size // manual
    return context.num_devices


def _on_explicit_mesh(
    run: Implementation,
    mesh: jax.sharding.AbstractMesh,
    specs: Sequence[jax.P],
    parallel_dims: Sequence[ParallelDim],
    devices: int,
) -> Callable[..., jax.Array]:
    """Runs on each device alone if only lanes are split; else lets XLA partition."""
    axes = mesh.explicit_axes
    places = {name: tuple(_dimension_of(name, spec) for spec in specs) for name in axes}
    used = {name: lane for name, lane in places.items() if set(lane) != {None}}
    # P(("a", "b")) and P(("b", "a")) split the same lane differently.
    splits = {entry_axes(entry) for spec in specs for entry in spec if entry}
    consistent = len(splits) == len(set(used.values()))

    def on_each_device(*shards: jax.Array) -> jax.Array:
        left = devices // count_shards(mesh, axes)
        summed = tuple(name for name, lane in used.items() if lane[-1] is None)
        return lax.psum(_with_split(run, left, *shards), summed)

    if consistent and all(lane in parallel_dims for lane in used.values()):
        whole = jax.shard_map(
            on_each_device,
            in_specs=tuple(specs[:-1]),
            out_specs=specs[-1],
            axis_names=set(axes),
            check_vma=False,
        )
    else:
        whole = jax.sharding.auto_axes(
            partial(_with_split, run, devices), axes=axes, out_sharding=specs[-1]
        )

    def under_mesh(*operands: jax.Array) -> jax.Array:
        with jax.sharding.use_abstract_mesh(mesh):
            return whole(*operands)

    return under_mesh


def _dimension_of(name: str, spec: jax.P) -> int | None:
    for dimension, entry in enumerate(spec):
        if name in entry_axes(entry):
            return dimension
    return None

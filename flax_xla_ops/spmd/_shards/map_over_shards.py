"""Runs per-shard code between full inputs and full outputs, as the ``PerShard`` layers do."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from flax_xla_ops._core.meshes import resolve_mesh
from flax_xla_ops._core.specs import axes_per_dim, broadcast_specs
from flax_xla_ops._core.types import AxisNames, PyTree, Shape
from flax_xla_ops.spmd._shards.context import ShardedDim
from flax_xla_ops.spmd._shards.conversions import full_to_shard, leaf_to_full
from flax_xla_ops.spmd._shards.module_call import is_shards_or_variable
from flax_xla_ops.spmd._shards.per_shard import per_shard
from flax_xla_ops.spmd._shards.shards import Shards, find_common_context, is_shards


def map_over_shards(
    f: Callable[..., Any],
    args: Sequence[Any],
    in_specs: PyTree,
    out_specs: PyTree,
    *,
    axis_names: Collection[str] | None = None,
    batch_axes: AxisNames | None = None,
) -> PyTree:
    """Splits ``args``, calls ``f`` on each device's shards, and joins its outputs.

    The batch may split unevenly if it comes first in every input and output.
    """
    run = per_shard(f, axis_names=axis_names, batch_axes=batch_axes)
    return call_with_shards(run, args, in_specs, out_specs, axis_names)


def call_with_shards(
    run: Callable[..., Any],
    args: Sequence[Any],
    in_specs: PyTree,
    out_specs: PyTree,
    axis_names: Collection[str] | None,
) -> PyTree:
    """Does the work of ``map_over_shards``, for a function that takes and returns ``Shards``."""
    if isinstance(in_specs, dict):
        in_specs = (in_specs,)
    elif isinstance(in_specs, list):
        in_specs = tuple(in_specs)
    leaves, treedef = jax.tree.flatten(tuple(args), is_shards_or_variable)
    specs = broadcast_specs("in_specs", in_specs, tuple(args), is_shards_or_variable)
    array_indices = [i for i, x in enumerate(leaves) if isinstance(x, jax.Array | np.ndarray)]
    arrays, array_specs = [leaves[i] for i in array_indices], [specs[i] for i in array_indices]
    mesh = resolve_mesh(*arrays)
    # Padding with zeros would give a normalising layer NaN gradients.
    shards = full_to_shard(arrays, array_specs, pad="edge", axis_names=axis_names)
    for i, x in zip(array_indices, shards, strict=True):
        leaves[i] = _mark_auto_padded(x)
    batch = _find_padded_batch(find_common_context(leaves).sharded_dims)

    results = run(*jax.tree.unflatten(treedef, leaves))
    outputs, treedef = jax.tree.flatten(results, is_shards)
    specs = broadcast_specs("out_specs", out_specs, results, is_shards)
    for y, spec in zip(outputs, specs, strict=True):
        if batch and is_shards(y):
            _check_keeps_batch(batch, y.shape, spec)
    with jax.sharding.use_abstract_mesh(mesh):
        pairs = zip(outputs, specs, strict=True)
        full_outputs = [leaf_to_full(y, spec) if is_shards(y) else y for y, spec in pairs]
    return jax.tree.unflatten(treedef, full_outputs)


def _mark_auto_padded(x: PyTree) -> PyTree:
    if not is_shards(x):
        return x
    sharded_dims = tuple(replace(d, auto_padded=d.padding > 0) for d in x.context.sharded_dims)
    return Shards(x.stacked, x.axes, replace(x.context, sharded_dims=sharded_dims))


def _find_padded_batch(sharded_dims: Sequence[ShardedDim]) -> ShardedDim | None:
    """Returns the batch dimension if it is padded. Raises if any other dimension is."""
    padded_dims = [d for d in sharded_dims if d.padding]
    for padded in padded_dims:
        batch_sizes = {d.full for d in sharded_dims if (d.axes, d.dim) == (padded.axes, 0)}
        if padded.dim != 0 or padded.axes != padded_dims[0].axes or len(batch_sizes) > 1:
            raise ValueError(
                f"in_specs splits dimension {padded.dim} of an input, of size {padded.full}, "
                f"unevenly over {padded.axes}. Only a batch that comes first in every input may "
                "be uneven."
            )
    return padded_dims[0] if padded_dims else None


def _check_keeps_batch(batch: ShardedDim, shape: Shape, spec: jax.P) -> None:
    if shape[:1] != (batch.local,) or axes_per_dim(spec, 1)[0] != batch.axes:
        raise ValueError(
            f"The batch of {batch.full} splits unevenly over {batch.axes}, and an output of local "
            f"shape {shape} and spec {spec} does not keep it, so padding could reach that output. "
            "Pass an even batch, or use spmd.full_to_shard with pad= and spmd.valid_mask."
        )

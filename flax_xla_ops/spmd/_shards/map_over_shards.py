"""Whole arrays in, per-shard code, whole arrays out."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from flax_xla_ops._core.meshes import resolve_mesh
from flax_xla_ops._core.pytrees import is_variable
from flax_xla_ops._core.specs import axes_per_dim, broadcast_specs
from flax_xla_ops._core.types import AxisNames
from flax_xla_ops.spmd._shards.context import ShardedDim
from flax_xla_ops.spmd._shards.conversions import full_to_shard, leaf_to_full
from flax_xla_ops.spmd._shards.per_shard import per_shard
from flax_xla_ops.spmd._shards.shards import Shards, find_common_context, is_shards


def map_over_shards(
    f: Callable[..., Any],
    args: Sequence[Any],
    in_specs: Any,
    out_specs: Any,
    *,
    axis_names: Collection[str] | None = None,
    batch_axes: AxisNames | None = None,
) -> Any:
    """``f(*args)`` on each shard. The batch may be uneven if every output keeps it."""
    run = per_shard(f, axis_names=axis_names, batch_axes=batch_axes)
    return call_with_shards(run, args, in_specs, out_specs, axis_names)


def call_with_shards(
    run: Callable[..., Any],
    args: Sequence[Any],
    in_specs: Any,
    out_specs: Any,
    axis_names: Collection[str] | None,
) -> Any:
    """``map_over_shards`` for a function that takes and returns ``Shards``."""
    if isinstance(in_specs, dict):
        in_specs = (in_specs,)
    elif isinstance(in_specs, list):
        in_specs = tuple(in_specs)
    leaves, structure = jax.tree.flatten(tuple(args), _is_leaf)
    specs = broadcast_specs("in_specs", in_specs, tuple(args), _is_leaf)
    whole = [i for i, x in enumerate(leaves) if isinstance(x, jax.Array | np.ndarray)]
    mesh = resolve_mesh(*(leaves[i] for i in whole))
    # Zeros as padding would give a normalising layer NaN gradients.
    parts = full_to_shard(
        [leaves[i] for i in whole], [specs[i] for i in whole], pad="edge", axis_names=axis_names
    )
    for i, part in zip(whole, parts, strict=True):
        leaves[i] = _unasked(part)
    batch = _padded_batch(find_common_context(leaves).sharded_dims)

    results = run(*jax.tree.unflatten(structure, leaves))
    outputs, structure = jax.tree.flatten(results, is_shards)
    specs = broadcast_specs("out_specs", out_specs, results, is_shards)
    for y, spec in zip(outputs, specs, strict=True):
        if batch and is_shards(y):
            _check_keeps(batch, y.shape, spec)
    with jax.sharding.use_abstract_mesh(mesh):
        pairs = zip(outputs, specs, strict=True)
        joined = [leaf_to_full(y, spec) if is_shards(y) else y for y, spec in pairs]
    return jax.tree.unflatten(structure, joined)


def _is_leaf(x: Any) -> bool:
    return is_shards(x) or is_variable(x)


def _unasked(x: Any) -> Any:
    if not is_shards(x):
        return x
    sharded_dims = tuple(
        replace(sharded_dim, auto_padded=sharded_dim.padding > 0)
        for sharded_dim in x.context.sharded_dims
    )
    return Shards(x.stacked, x.axes, replace(x.context, sharded_dims=sharded_dims))


def _padded_batch(sharded_dims: Sequence[ShardedDim]) -> ShardedDim | None:
    padded = [sharded_dim for sharded_dim in sharded_dims if sharded_dim.padding]
    for sharded_dim in padded:
        beside = {
            other.full for other in sharded_dims if (other.axes, other.dim) == (sharded_dim.axes, 0)
        }
        if sharded_dim.dim != 0 or sharded_dim.axes != padded[0].axes or len(beside) > 1:
            raise ValueError(
                f"in_specs splits dimension {sharded_dim.dim} of an input, of size {sharded_dim.full}, unevenly "
                f"over {sharded_dim.axes}. Only a batch that comes first in every input may be uneven."
            )
    return padded[0] if padded else None


def _check_keeps(batch: ShardedDim, shape: tuple[int, ...], spec: jax.P) -> None:
    if shape[:1] != (batch.local,) or axes_per_dim(spec, 1)[0] != batch.axes:
        raise ValueError(
            f"The batch of {batch.full} splits unevenly over {batch.axes}, and an output of local "
            f"shape {shape} and spec {spec} does not keep it, so padding could reach that output. "
            "Pass an even batch, or use spmd.full_to_shard with pad= and spmd.valid_mask."
        )

"""Whole arrays in, per-shard code, whole arrays out."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from flax_xla_ops._core.mesh import mesh_in_force
from flax_xla_ops._core.region import AxisNames, Cut
from flax_xla_ops.spmd.calls import is_variable
from flax_xla_ops.spmd.conversions import full_to_shard, to_full
from flax_xla_ops.spmd.mapping import per_shard
from flax_xla_ops.spmd.shards import Shards, common_region, is_shards
from flax_xla_ops.spmd.specs import by_dimension, spread


def round_trip(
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
    return through_shards(run, args, in_specs, out_specs, axis_names)


def through_shards(
    run: Callable[..., Any],
    args: Sequence[Any],
    in_specs: Any,
    out_specs: Any,
    axis_names: Collection[str] | None,
) -> Any:
    """``round_trip`` for a function that takes and returns ``Shards``."""
    if isinstance(in_specs, dict):
        in_specs = (in_specs,)
    elif isinstance(in_specs, list):
        in_specs = tuple(in_specs)
    leaves, structure = jax.tree.flatten(tuple(args), _is_leaf)
    specs = spread("in_specs", in_specs, tuple(args), _is_leaf)
    whole = [i for i, x in enumerate(leaves) if isinstance(x, jax.Array | np.ndarray)]
    mesh = mesh_in_force(*(leaves[i] for i in whole))
    # Zeros as padding would give a normalising layer NaN gradients.
    parts = full_to_shard(
        [leaves[i] for i in whole], [specs[i] for i in whole], pad="edge", axis_names=axis_names
    )
    for i, part in zip(whole, parts, strict=True):
        leaves[i] = _unasked(part)
    batch = _padded_batch(common_region(leaves).cuts)

    results = run(*jax.tree.unflatten(structure, leaves))
    outputs, structure = jax.tree.flatten(results, is_shards)
    specs = spread("out_specs", out_specs, results, is_shards)
    for y, spec in zip(outputs, specs, strict=True):
        if batch and is_shards(y):
            _check_keeps(batch, y.shape, spec)
    with jax.sharding.use_abstract_mesh(mesh):
        pairs = zip(outputs, specs, strict=True)
        joined = [to_full(y, spec) if is_shards(y) else y for y, spec in pairs]
    return jax.tree.unflatten(structure, joined)


def _is_leaf(x: Any) -> bool:
    return is_shards(x) or is_variable(x)


def _unasked(x: Any) -> Any:
    if not is_shards(x):
        return x
    cuts = tuple(replace(cut, unasked=cut.padding > 0) for cut in x.region.cuts)
    return Shards(x.stacked, x.axes, replace(x.region, cuts=cuts))


def _padded_batch(cuts: Sequence[Cut]) -> Cut | None:
    padded = [cut for cut in cuts if cut.padding]
    for cut in padded:
        beside = {other.full for other in cuts if (other.axes, other.dim) == (cut.axes, 0)}
        if cut.dim != 0 or cut.axes != padded[0].axes or len(beside) > 1:
            raise ValueError(
                f"in_specs splits dimension {cut.dim} of an input, of size {cut.full}, unevenly "
                f"over {cut.axes}. Only a batch that comes first in every input may be uneven."
            )
    return padded[0] if padded else None


def _check_keeps(batch: Cut, shape: tuple[int, ...], spec: jax.P) -> None:
    if shape[:1] != (batch.local,) or by_dimension(spec, 1)[0] != batch.axes:
        raise ValueError(
            f"The batch of {batch.full} splits unevenly over {batch.axes}, and an output of local "
            f"shape {shape} and spec {spec} does not keep it, so padding could reach that output. "
            "Pass an even batch, or use spmd.full_to_shard with pad= and spmd.valid_mask."
        )

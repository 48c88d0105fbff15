"""A module's parameters and statistics, on their way into per-shard code and out of it."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from flax_xla_ops._core.specs import check_spec, count_shards, filter_spec, spec_axes
from flax_xla_ops.spmd._shards.context import ShardContext
from flax_xla_ops.spmd._shards.conversions import full_to_shard, leaf_to_full
from flax_xla_ops.spmd._shards.shards import Shards, is_shards, squeeze_size_one_axes


def split_state(name: str, value: Any, spec: jax.P | None, context: ShardContext) -> Any:
    """``value`` as ``Shards``, if ``spec`` splits it along the region's axes."""
    if spec is None:
        return value
    for x in jax.tree.leaves(value):
        check_spec(f"The spec of {name}", spec, np.shape(x), context.mesh)
        for size, entry in zip(x.shape, filter_spec(spec, context.manual), strict=False):
            if size % (ways := count_shards(context.mesh, entry)):
                raise ValueError(
                    f"{name} has shape {x.shape}, which {spec} splits unevenly over {ways} "
                    f"devices. Make that size a multiple of {ways}."
                )
    if context.manual.isdisjoint(spec_axes(spec)):
        return value
    with jax.sharding.use_abstract_mesh(context.mesh):
        parts = full_to_shard(value, filter_spec(spec, context.manual), axis_names=context.manual)
    return jax.tree.map(
        lambda x: Shards(
            x.stacked,
            x.axes,
            replace(x.context, sharded_dims=(), state_sharded_dims=x.context.sharded_dims),
        ),
        parts,
        is_leaf=is_shards,
    )


def join_state(name: str, value: Any, spec: jax.P | None) -> Any:
    """The whole arrays, from the ``Shards`` that per-shard code wrote."""

    def join(x: Any) -> Any:
        if not is_shards(x):
            return x
        x, along = squeeze_size_one_axes(x), filter_spec(spec or jax.P(), x.context.manual)
        if strays := [axis for axis in x.axes if axis not in spec_axes(along)]:
            raise ValueError(
                f"Per-shard code gave {name} a value that differs along mesh axes {strays}, but it "
                "is one array for all devices. Give it a spec, or reduce it with spmd.all_reduce. "
                "Our BatchNorm does so; stock Flax's does not."
            )
        with jax.sharding.use_abstract_mesh(x.context.mesh):
            return leaf_to_full(
                Shards(x.stacked, x.axes, replace(x.context, sharded_dims=())), along
            )

    return jax.tree.map(join, value, is_leaf=is_shards)

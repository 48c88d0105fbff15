"""Splits a module's state on entry to per-shard code, and joins it again on exit."""

from dataclasses import replace

import jax
import numpy as np

from flax_xla_ops._core.specs import check_spec, count_shards, filter_spec, spec_axes
from flax_xla_ops._core.types import PyTree
from flax_xla_ops.spmd._shards.context import ShardContext
from flax_xla_ops.spmd._shards.conversions import full_to_shard, leaf_to_full
from flax_xla_ops.spmd._shards.shards import Shards, is_shards, squeeze_size_one_axes


def split_state(name: str, value: PyTree, spec: jax.P | None, context: ShardContext) -> PyTree:
    """Returns ``value`` as ``Shards`` if ``spec`` splits it over manual axes, or else unchanged."""
    if spec is None:
        return value
    for x in jax.tree.leaves(value):
        check_spec(f"The spec of {name}", spec, np.shape(x), context.mesh)
        for size, entry in zip(x.shape, filter_spec(spec, context.manual), strict=False):
            if size % (num_shards := count_shards(context.mesh, entry)):
                raise ValueError(
                    f"{name} has shape {x.shape}, which {spec} splits unevenly over "
                    f"{num_shards} devices. Make that size a multiple of {num_shards}."
                )
    if context.manual.isdisjoint(spec_axes(spec)):
        return value
    with jax.sharding.use_abstract_mesh(context.mesh):
        shards = full_to_shard(value, filter_spec(spec, context.manual), axis_names=context.manual)
    return jax.tree.map(_mark_as_state, shards, is_leaf=is_shards)


def join_state(name: str, value: PyTree, spec: jax.P | None) -> PyTree:
    """Converts the ``Shards`` that per-shard code wrote to a variable back to full arrays."""

    def join_leaf(x: PyTree) -> PyTree:
        if not is_shards(x):
            return x
        x = squeeze_size_one_axes(x)
        manual_spec = filter_spec(spec or jax.P(), x.context.manual)
        if unreduced := [axis for axis in x.axes if axis not in spec_axes(manual_spec)]:
            raise ValueError(
                f"Per-shard code gave {name} a value that varies over mesh axes {unreduced}, "
                "but it is one array for all devices. Give it a spec, or reduce it with "
                "spmd.all_reduce. Our BatchNorm does so; stock Flax's does not."
            )
        with jax.sharding.use_abstract_mesh(x.context.mesh):
            unpadded = Shards(x.stacked, x.axes, replace(x.context, sharded_dims=()))
            return leaf_to_full(unpadded, manual_spec)

    return jax.tree.map(join_leaf, value, is_leaf=is_shards)


def _mark_as_state(x: Shards) -> Shards:
    context = replace(x.context, sharded_dims=(), state_sharded_dims=x.context.sharded_dims)
    return Shards(x.stacked, x.axes, context)

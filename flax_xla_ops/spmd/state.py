"""A module's parameters and statistics, on their way into per-shard code and out of it."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from flax_xla_ops._core.mesh import device_count
from flax_xla_ops._core.region import Region
from flax_xla_ops.spmd.conversions import full_to_shard, to_full
from flax_xla_ops.spmd.shards import Shards, is_shards, without_lone_axes
from flax_xla_ops.spmd.specs import check_spec, only, spec_axes


def split_state(name: str, value: Any, spec: jax.P | None, region: Region) -> Any:
    """``value`` as ``Shards``, if ``spec`` splits it along the region's axes."""
    if spec is None:
        return value
    for x in jax.tree.leaves(value):
        check_spec(f"The spec of {name}", spec, np.shape(x), region.mesh)
        for size, entry in zip(x.shape, only(spec, region.manual), strict=False):
            if size % (ways := device_count(region.mesh, entry)):
                raise ValueError(
                    f"{name} has shape {x.shape}, which {spec} splits unevenly over {ways} "
                    f"devices. Make that size a multiple of {ways}."
                )
    if region.manual.isdisjoint(spec_axes(spec)):
        return value
    with jax.sharding.use_abstract_mesh(region.mesh):
        parts = full_to_shard(value, only(spec, region.manual), axis_names=region.manual)
    return jax.tree.map(
        lambda x: Shards(x.stacked, x.axes, replace(x.region, cuts=(), state_cuts=x.region.cuts)),
        parts,
        is_leaf=is_shards,
    )


def joined_state(name: str, value: Any, spec: jax.P | None) -> Any:
    """The whole arrays, from the ``Shards`` that per-shard code wrote."""

    def join(x: Any) -> Any:
        if not is_shards(x):
            return x
        x, along = without_lone_axes(x), only(spec or jax.P(), x.region.manual)
        if strays := [axis for axis in x.axes if axis not in spec_axes(along)]:
            raise ValueError(
                f"Per-shard code gave {name} a value that differs along mesh axes {strays}, but it "
                "is one array for all devices. Give it a spec, or reduce it with spmd.all_reduce. "
                "Our BatchNorm does so; stock Flax's does not."
            )
        with jax.sharding.use_abstract_mesh(x.region.mesh):
            return to_full(Shards(x.stacked, x.axes, replace(x.region, cuts=())), along)

    return jax.tree.map(join, value, is_leaf=is_shards)

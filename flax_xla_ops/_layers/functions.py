"""The pools and ``gelu``, which unlike their counterparts in ``ops`` also take ``Shards``."""

import inspect
from functools import wraps
from typing import Any, cast

import jax
import numpy as np

from flax_xla_ops import ops
from flax_xla_ops._core.types import Function, PyTree
from flax_xla_ops._layers.halo_check import check_needs_no_halo
from flax_xla_ops.spmd._shards.context import get_shard_context
from flax_xla_ops.spmd._shards.per_shard import takes_shards


def _add_halo_check(pool: Function) -> Function:
    """Makes ``pool`` raise in per-shard code if its window crosses the edge of a shard."""
    signature = inspect.signature(pool)

    @wraps(pool)
    def checked(*args: Any, **kwargs: Any) -> PyTree:
        result = pool(*args, **kwargs)
        if get_shard_context() is not None:
            arguments = signature.bind(*args, **kwargs).arguments
            check_needs_no_halo(
                arguments["inputs"],
                jax.tree.leaves(result)[0],  # without the indices, if those are returned too
                np.ravel(arguments["window_shape"]).tolist(),
                arguments.get("strides"),
                arguments.get("window_dilation"),
                arguments.get("padding", "VALID"),
            )
        return result

    return cast(Function, checked)


avg_pool = takes_shards(_add_halo_check(ops.avg_pool))
max_pool = takes_shards(_add_halo_check(ops.max_pool))
min_pool = takes_shards(_add_halo_check(ops.min_pool))
gelu = takes_shards(ops.gelu)

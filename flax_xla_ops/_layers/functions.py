"""The pools and ``gelu``, which unlike their twins in ``ops`` take ``Shards``."""

import inspect
from functools import wraps
from typing import Any, cast

import jax
import numpy as np

from flax_xla_ops import ops
from flax_xla_ops._core.types import Function
from flax_xla_ops._layers.halo_check import check_needs_no_halo
from flax_xla_ops.spmd._shards.context import get_shard_context
from flax_xla_ops.spmd._shards.per_shard import takes_shards


def _pool(pool: Function) -> Function:
    signature = inspect.signature(pool)

    @takes_shards
    @wraps(pool)
    def checked(*args: Any, **kwargs: Any) -> Any:
        result = pool(*args, **kwargs)
        if get_shard_context() is not None:
            given = signature.bind(*args, **kwargs).arguments
            x, y = given["inputs"], jax.tree.leaves(result)[0]
            steps = (
                given.get("strides"),
                given.get("window_dilation"),
                given.get("padding", "VALID"),
            )
            check_needs_no_halo(x, y, np.ravel(given["window_shape"]), *steps)
        return result

    return cast(Function, checked)


avg_pool = _pool(ops.avg_pool)
max_pool = _pool(ops.max_pool)
min_pool = _pool(ops.min_pool)
gelu = takes_shards(ops.gelu)

"""The pooling primitives and their derivative rules.

A max pool's tangent is its input's tangent at the winning tap. So the backward pass
keeps one small integer for each output, where stock keeps the whole input.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad

from flax_xla_ops._core.primitives.rules import (
    bind_matching_vma,
    def_leading_batching,
    def_transposes,
    make_primitive,
)
from flax_xla_ops._core.specs import inherit_spec
from flax_xla_ops._core.windows import WindowDims
from flax_xla_ops._lowering.dispatch import register_lowering
from flax_xla_ops._lowering.partitioning import Implementation, ParallelDim
from flax_xla_ops._lowering.portable import pool


def _resized(x: Any, sizes: Sequence[int]) -> Any:
    """``x``'s type with other spatial sizes, still split wherever they divide."""
    shape = (*x.shape[: -1 - len(sizes)], *sizes, x.shape[-1])
    sharding = jax.NamedSharding(x.sharding.mesh, inherit_spec(x, shape))
    return x.update(shape=shape, sharding=sharding)


def _pooled_type(x: Any, *_: Any, window_dims: WindowDims, **__: Any) -> Any:
    return _resized(x, [window_dim.out for window_dim in window_dims])


def _winner_type(x: Any, *, window_dims: WindowDims, **_: Any) -> Any:
    return _pooled_type(x, window_dims=window_dims).update(
        dtype=pool.tap_dtype(window_dims), weak_type=False
    )


def _input_type(g: Any, *_: Any, window_dims: WindowDims) -> Any:
    return _resized(g, [window_dim.size for window_dim in window_dims])


def _parallel_dims(*operands: Any, window_dims: WindowDims, **_: Any) -> Iterator[ParallelDim]:
    channels = operands[0].ndim - 1
    for dim in (*range(channels - len(window_dims)), channels):
        yield (dim,) * (len(operands) + 1)


def _define(
    name: str,
    result_type: Callable[..., Any],
    portable: Implementation,
    accelerator: Implementation | None = None,
) -> Primitive:
    primitive = make_primitive(name, result_type)
    register_lowering(primitive, portable, _parallel_dims, accelerator=accelerator)
    def_leading_batching(primitive)
    return primitive


extreme_p = _define("pool_extreme", _pooled_type, pool.extreme, accelerator=pool.extreme_by_lax)
argmax_p = _define("pool_winner", _winner_type, pool.winner)
gather_p = _define("pool_collect", _pooled_type, pool.collect, accelerator=pool.collect_by_lax)
scatter_p = _define("pool_spread", _input_type, pool.spread)


def window_argmax(
    x: jax.Array, window_dims: WindowDims, largest: bool, *, nan_wins: bool
) -> jax.Array:
    return argmax_p.bind(
        lax.stop_gradient(x), window_dims=window_dims, largest=largest, nan_wins=nan_wins
    )


def _extreme_jvp(
    tangent: jax.Array, x: jax.Array, *, window_dims: WindowDims, largest: bool
) -> jax.Array:
    return bind_matching_vma(
        gather_p,
        tangent,
        window_argmax(x, window_dims, largest, nan_wins=False),
        window_dims=window_dims,
    )


ad.defjvp(extreme_p, _extreme_jvp)
ad.defjvp(argmax_p, None)
def_transposes(gather_p, scatter_p)

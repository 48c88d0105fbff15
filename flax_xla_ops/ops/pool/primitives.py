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

from flax_xla_ops._core.lowering import Lane
from flax_xla_ops._core.mesh import inherited_spec
from flax_xla_ops._core.primitive import bind, def_leading_batch, def_transposes, define
from flax_xla_ops.ops.pool import kernels
from flax_xla_ops.ops.windows.axis import Axes


def _resized(x: Any, sizes: Sequence[int]) -> Any:
    """``x``'s type with other spatial sizes, still split wherever they divide."""
    shape = (*x.shape[: -1 - len(sizes)], *sizes, x.shape[-1])
    sharding = jax.NamedSharding(x.sharding.mesh, inherited_spec(x, shape))
    return x.update(shape=shape, sharding=sharding)


def _pooled_type(x: Any, *_: Any, axes: Axes, **__: Any) -> Any:
    return _resized(x, [axis.out for axis in axes])


def _winner_type(x: Any, *, axes: Axes, **_: Any) -> Any:
    return _pooled_type(x, axes=axes).update(dtype=kernels.tap_dtype(axes), weak_type=False)


def _input_type(g: Any, *_: Any, axes: Axes) -> Any:
    return _resized(g, [axis.size for axis in axes])


def _lanes(*operands: Any, axes: Axes, **_: Any) -> Iterator[Lane]:
    channels = operands[0].ndim - 1
    for dim in (*range(channels - len(axes)), channels):
        yield (dim,) * (len(operands) + 1)


def _define(name: str, result_type: Callable[..., Any], **implementations: Any) -> Primitive:
    primitive = define(name, result_type=result_type, lanes=_lanes, **implementations)
    def_leading_batch(primitive)
    return primitive


extreme_p = _define(
    "pool_extreme", _pooled_type, algorithm=kernels.extreme, off_cpu=kernels.extreme_by_lax
)
winner_p = _define("pool_winner", _winner_type, algorithm=kernels.winner)
collect_p = _define(
    "pool_collect", _pooled_type, algorithm=kernels.collect, off_cpu=kernels.collect_by_lax
)
spread_p = _define("pool_spread", _input_type, algorithm=kernels.spread)


def winning_taps(x: jax.Array, axes: Axes, largest: bool, *, nan_wins: bool) -> jax.Array:
    return winner_p.bind(lax.stop_gradient(x), axes=axes, largest=largest, nan_wins=nan_wins)


def _extreme_jvp(tangent: jax.Array, x: jax.Array, *, axes: Axes, largest: bool) -> jax.Array:
    return bind(collect_p, tangent, winning_taps(x, axes, largest, nan_wins=False), axes=axes)


ad.defjvp(extreme_p, _extreme_jvp)
ad.defjvp(winner_p, None)
def_transposes(collect_p, spread_p)

"""The pooling primitives and their derivative rules.

A max pool's tangent is its input's tangent at the selected tap. The CPU finds that tap from an
argmax, one small integer for each output, and GPUs and TPUs from the pool's input, as stock does.
The platform is not known while tracing, so ``gather_p`` and ``scatter_p`` take both, and XLA
removes whichever is not read. With neither, they are a window sum and its transpose.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive

from flax_xla_ops._core import compat
from flax_xla_ops._core.primitives.rules import (
    bind_matching_vma,
    def_leading_batching,
    def_transposes,
    make_primitive,
)
from flax_xla_ops._core.specs import inherit_spec
from flax_xla_ops._core.types import Aval
from flax_xla_ops._core.windows import WindowDims
from flax_xla_ops._lowering.accelerator import pool as accelerator_pool
from flax_xla_ops._lowering.dispatch import KernelImplementation, register_lowering
from flax_xla_ops._lowering.kernels.pool.planner import pool_with_kernel
from flax_xla_ops._lowering.partitioning import Implementation, ParallelDim
from flax_xla_ops._lowering.portable import pool


def _resize_aval(x: Aval, sizes: Sequence[int]) -> Aval:
    """Returns ``x`` with other spatial sizes, still sharded wherever they divide evenly."""
    shape = (*x.shape[: -1 - len(sizes)], *sizes, x.shape[-1])
    sharding = jax.NamedSharding(x.sharding.mesh, inherit_spec(x, shape))
    return x.update(shape=shape, sharding=sharding)


def _pooled_aval(x: Aval, *_: Aval, window_dims: WindowDims, **__: Any) -> Aval:
    return _resize_aval(x, [w.out for w in window_dims])


def _argmax_aval(x: Aval, *, window_dims: WindowDims, **_: Any) -> Aval:
    return _pooled_aval(x, window_dims=window_dims).update(
        dtype=pool.tap_dtype(window_dims), weak_type=False
    )


def _input_aval(g: Aval, *_: Aval, window_dims: WindowDims, **__: Any) -> Aval:
    return _resize_aval(g, [w.size for w in window_dims])


def _parallel_dims(*operands: Aval, window_dims: WindowDims, **_: Any) -> Iterator[ParallelDim]:
    channels = operands[0].ndim - 1
    for dim in (*range(channels - len(window_dims)), channels):
        yield (dim,) * (len(operands) + 1)


def _define(
    name: str,
    abstract_eval: Callable[..., Aval],
    portable: Implementation,
    kernel: KernelImplementation,
    accelerator: Implementation | None = None,
) -> Primitive:
    primitive = make_primitive(name, abstract_eval)
    register_lowering(primitive, portable, _parallel_dims, kernel=kernel, accelerator=accelerator)
    def_leading_batching(primitive)
    return primitive


def _drop_pool_input(implementation: Implementation) -> Implementation:
    """Adapts a gather or scatter that reads the argmax alone to its primitive's operands."""

    def run(
        values: jax.Array, *selection: jax.Array, largest: bool = True, **params: Any
    ) -> jax.Array:
        return implementation(values, *selection[:1], **params)

    return run


extreme_p = _define(
    "pool_extreme",
    _pooled_aval,
    pool.reduce_extreme,
    partial(pool_with_kernel, "extreme"),
    pool.extreme_with_lax,
)
argmax_p = _define(
    "pool_argmax", _argmax_aval, pool.find_argmax, partial(pool_with_kernel, "argmax")
)
gather_p = _define(
    "pool_gather",
    _pooled_aval,
    _drop_pool_input(pool.gather),
    _drop_pool_input(partial(pool_with_kernel, "gather")),
    accelerator_pool.gather,
)
scatter_p = _define(
    "pool_scatter",
    _input_aval,
    _drop_pool_input(pool.scatter),
    _drop_pool_input(partial(pool_with_kernel, "scatter")),
    accelerator_pool.scatter,
)


def window_argmax(
    x: jax.Array, window_dims: WindowDims, largest: bool, *, nan_wins: bool
) -> jax.Array:
    """Returns the number of the tap that holds each window's largest or smallest value."""
    return argmax_p.bind(
        lax.stop_gradient(x), window_dims=window_dims, largest=largest, nan_wins=nan_wins
    )


def bind_at_argmax(
    primitive: Primitive, values: jax.Array, x: jax.Array, *, window_dims: WindowDims, largest: bool
) -> jax.Array:
    """Gathers or scatters ``values`` at the position of each window's extreme in ``x``."""
    selection = window_argmax(x, window_dims, largest, nan_wins=False), lax.stop_gradient(x)
    return bind_matching_vma(
        primitive, values, *selection, window_dims=window_dims, largest=largest
    )


compat.defjvp(extreme_p, partial(bind_at_argmax, gather_p))
compat.defjvp(argmax_p, None)
def_transposes(gather_p, scatter_p)

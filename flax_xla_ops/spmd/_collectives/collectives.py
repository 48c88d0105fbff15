"""``all_reduce``, ``reduce_scatter`` and ``all_gather``, differentiable for every reduction."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flax_xla_ops._core.arguments import canonicalize_axes
from flax_xla_ops._core.dtypes import total_order_key, upcast
from flax_xla_ops._core.manual_axes import (
    axis_size,
    cast_to_varying,
    resolve_bound_axes,
    tracks_vma,
)
from flax_xla_ops._core.types import AxisNames
from flax_xla_ops.spmd._shards.context import get_shard_context
from flax_xla_ops.spmd._shards.per_shard import takes_shards
from flax_xla_ops.spmd._shards.replicas import find_padded_dim, slice_local_shard

Reduction = Literal["add", "mean", "max", "min", "mul"]
Axes = tuple[Any, ...]

LOCAL_REDUCERS: dict[str, Callable[..., jax.Array]] = {
    "add": partial(jnp.sum, promote_integers=False),
    "mean": jnp.mean,
    "max": jnp.max,
    "min": jnp.min,
    "mul": partial(jnp.prod, promote_integers=False),
}
"""Each reduction, along a dimension of one array."""


@takes_shards
def all_reduce(x: Any, axis_name: AxisNames, op: Reduction = "add") -> Any:
    """Reduces elementwise over the devices along ``axis_name``. Each gets the result.

    Narrow floats are summed in float32. As in ``jnp.max``, a NaN wins, and equal extremes share
    the gradient. With no mesh there is nothing to reduce.

    Args:
        x: ``Shards``, a local array in per-shard code, or a pytree of either.
        axis_name: One mesh axis or several.
        op: ``"add"``, ``"mean"``, ``"max"``, ``"min"`` or ``"mul"``.

    Examples:
        >>> def largest(x):
        ...     parts = spmd.full_to_shard(x, jax.P("data"))
        ...     return spmd.shard_to_full(spmd.all_reduce(parts, "data", "max"), jax.P())[0]
        >>> with jax.set_mesh(spmd.make_mesh(data=4)):
        ...     print(jax.grad(largest)(jnp.arange(4.0)))
        [0. 0. 0. 1.]
    """
    axes = _reduced_axes(axis_name)
    return jax.tree.map(lambda leaf: _all_reduce(_operand(leaf, op), axes, op), x)


@takes_shards
def reduce_scatter(x: Any, axis_name: AxisNames, axis: int = 0, op: Reduction = "add") -> Any:
    """``all_reduce``, of which each device keeps only its part of dimension ``axis``.

    The dimension must split evenly, or be as long as one that ``full_to_shard`` padded here.
    """
    axes = _reduced_axes(axis_name)

    def scatter(leaf: Any) -> jax.Array:
        whole = _operand(leaf, op)
        (dim,) = canonicalize_axes(whole, axis)
        return _reduce_scatter(_evened(whole, axes, dim), axes, dim, op)

    return jax.tree.map(scatter, x)


@takes_shards
def all_gather(x: Any, axis_name: AxisNames, axis: int = 0, *, varying: bool = False) -> Any:
    """Joins every device's part along dimension ``axis``. The result counts as replicated.

    Rows that ``full_to_shard`` added as padding are dropped.

    With ``varying`` it counts as differing instead, as ``lax.all_gather``'s does. Use that for
    split weights that only meet per-shard data: their gradient is then one reduce-scatter, not an
    all-reduce of the whole.
    """
    axes = resolve_bound_axes(axis_name)

    def gather(leaf: Any) -> jax.Array:
        (dim,) = canonicalize_axes(leaf, axis)
        whole = all_gather_padded(jnp.asarray(leaf), axes, dim, varying)
        sharded_dim = find_padded_dim(axes, np.shape(leaf), dim)
        return (
            whole if sharded_dim is None else lax.slice_in_dim(whole, 0, sharded_dim.full, axis=dim)
        )

    return jax.tree.map(gather, x)


def all_gather_padded(x: jax.Array, axes: Axes, dim: int, varying: bool = False) -> jax.Array:
    """``all_gather`` over bound ``axes``, padding and all."""
    if not axes:
        return x
    to = "invarying" if tracks_vma(axes) and not varying else "varying"
    return lax.all_gather(cast_to_varying(x, axes), axes, axis=dim, tiled=True, to=to)


def permute_devices(x: jax.Array, axes: Axes, pairs: Sequence[tuple[int, int]]) -> jax.Array:
    """Sends ``x`` from each source to its target. A device that is no target gets zeros."""
    if not axes or not pairs:
        return x if pairs else jnp.zeros_like(cast_to_varying(x, axes))
    # lax numbers the devices in the mesh's order of axes, whatever order it is given.
    names = jax.sharding.get_abstract_mesh().axis_names
    ordered = tuple(sorted(axes, key=lambda axis: names.index(axis) if axis in names else -1))
    numbers = np.arange(axis_size(axes)).reshape([axis_size((axis,)) for axis in ordered])
    renumbered = numbers.transpose([ordered.index(axis) for axis in axes]).ravel().tolist()
    moves = [(renumbered[source], renumbered[target]) for source, target in pairs]
    return lax.ppermute(cast_to_varying(x, axes), ordered, moves)


def _reduced_axes(axis_name: AxisNames) -> Axes:
    axes, context = resolve_bound_axes(axis_name), get_shard_context()
    if context is not None and not context.flags.has_masked:
        for sharded_dim in context.sharded_dims_over(axes):
            if sharded_dim.auto_padded:
                raise ValueError(
                    f"The batch of {sharded_dim.full} splits unevenly over {sharded_dim.axes}, so padding could "
                    "reach this reduction. Mask it with spmd.valid_mask, or pass an even batch."
                )
    return axes


def _operand(x: Any, op: str) -> jax.Array:
    """``x`` in the result's dtype."""
    if op not in LOCAL_REDUCERS:
        raise ValueError(f"op is {op!r}. Pass {' or '.join(map(repr, LOCAL_REDUCERS))}.")
    x = jnp.asarray(x)
    if op in ("max", "min"):
        if jnp.iscomplexobj(x):
            raise TypeError(f"op is {op!r}, but x has dtype {x.dtype}, which has no order.")
        return x
    return x.astype(jnp.result_type(x, float if op == "mean" else int))


def _all_reduce(x: jax.Array, axes: Axes, op: str) -> jax.Array:
    if not axes:
        return x
    if op in ("add", "mean"):
        total = lax.psum(cast_to_varying(upcast(x), axes), axes)
        return (total / axis_size(axes) if op == "mean" else total).astype(x.dtype)
    if op == "mul":
        return LOCAL_REDUCERS[op](upcast(all_gather_padded(x[None], axes, 0)), 0).astype(x.dtype)
    return _extreme(axes, op, cast_to_varying(upcast(x), axes)).astype(x.dtype)


def _reduce_scatter(x: jax.Array, axes: Axes, dim: int, op: str) -> jax.Array:
    if not axes or op not in ("add", "mean"):
        return slice_local_shard(_all_reduce(x, axes, op), axes, dim)
    total = lax.psum_scatter(
        cast_to_varying(upcast(x), axes), axes, scatter_dimension=dim, tiled=True
    )
    return (total / axis_size(axes) if op == "mean" else total).astype(x.dtype)


def _evened(x: jax.Array, axes: Axes, dim: int) -> jax.Array:
    size, context = x.shape[dim], get_shard_context()
    padded = [
        sharded_dim
        for sharded_dim in (context.sharded_dims if context else ())
        if sharded_dim.axes == axes and sharded_dim.padding
    ]
    if size % axis_size(axes) == 0:
        if alike := [
            sharded_dim.full
            for sharded_dim in padded
            if sharded_dim.full + sharded_dim.padding == size
        ]:
            raise ValueError(
                f"Dimension {dim} of shape {x.shape} would be cut to the size that an input of "
                f"{alike[0]} rows was padded to, so it could not be told which rows are padding. "
                "Pad that input before full_to_shard."
            )
        return x
    if not any(sharded_dim.full == size for sharded_dim in padded):
        raise ValueError(
            f"Dimension {dim} of shape {x.shape} splits unevenly over {axis_size(axes)} devices. "
            f"Pad it to a multiple of {axis_size(axes)}."
        )
    return jnp.pad(x, [(0, -size % axis_size(axes) * (d == dim)) for d in range(x.ndim)])


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _extreme(axes: Axes, op: str, x: jax.Array) -> jax.Array:
    reduce = lax.pmax if op == "max" else lax.pmin
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return reduce(x, axes)
    # XLA's reduction over devices drops NaN, so integers that order like the floats go instead.
    key = total_order_key(x)
    limits = jnp.iinfo(key.dtype)
    best = reduce(jnp.where(jnp.isnan(x), limits.max if op == "max" else limits.min, key), axes)
    return lax.bitcast_convert_type(jnp.where(best < 0, best ^ limits.max, best), x.dtype)


@_extreme.defjvp
def _extreme_jvp(axes: Axes, op: str, primals: Any, tangents: Any) -> tuple[jax.Array, Any]:
    (x,), (tangent,) = primals, tangents
    best = _extreme(axes, op, x)
    if tangent.dtype == jax.dtypes.float0:
        return best, np.zeros(best.shape, jax.dtypes.float0)
    winners = lax.psum((x == best).astype(x.dtype), axes)
    return best, lax.psum(jnp.where(x == best, tangent, 0), axes) / winners

"""Collectives that are differentiable for every reduction, and aware of padding."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from flax_xla_ops._core.arguments import canonicalize_axes
from flax_xla_ops._core.dtypes import total_order_key, upcast
from flax_xla_ops._core.manual_axes import (
    axis_size,
    cast_to_varying,
    resolve_bound_axes,
    tracks_vma,
)
from flax_xla_ops._core.types import AxisNames, BoundAxes, PyTree
from flax_xla_ops.spmd._shards.context import get_shard_context
from flax_xla_ops.spmd._shards.per_shard import takes_shards
from flax_xla_ops.spmd._shards.replicas import find_padded_dim, slice_local_shard

Reduction = Literal["add", "mean", "max", "min", "mul"]

LOCAL_REDUCERS: dict[str, Callable[..., jax.Array]] = {
    "add": partial(jnp.sum, promote_integers=False),
    "mean": jnp.mean,
    "max": jnp.max,
    "min": jnp.min,
    "mul": partial(jnp.prod, promote_integers=False),
}
"""For each reduction, the function that applies it along a dimension of one array."""


@takes_shards
def all_reduce(x: PyTree, axis_name: AxisNames, op: Reduction = "add") -> PyTree:
    """Reduces ``x`` elementwise over the devices along ``axis_name``, and gives each the result.

    Low-precision floats are summed in float32. As in ``jnp.max``, NaN propagates, and tied
    extremes share the gradient. With no mesh there is nothing to reduce.

    Args:
        x: ``Shards``, a local array in per-shard code, or a pytree of either.
        axis_name: One mesh axis or several.
        op: ``"add"``, ``"mean"``, ``"max"``, ``"min"`` or ``"mul"``.

    Returns:
        The reduction, with the structure and shapes of ``x``, replicated over ``axis_name``.

    Examples:
        >>> def largest(x):
        ...     shards = spmd.full_to_shard(x, jax.P("data"))
        ...     return spmd.shard_to_full(spmd.all_reduce(shards, "data", "max"), jax.P())[0]
        >>> with jax.set_mesh(spmd.make_mesh(data=4)):
        ...     print(jax.grad(largest)(jnp.arange(4.0)))
        [0. 0. 0. 1.]
    """
    axes = _resolve_reduction_axes(axis_name)
    return jax.tree.map(lambda leaf: _all_reduce(_to_result_dtype(leaf, op), axes, op), x)


@takes_shards
def reduce_scatter(x: PyTree, axis_name: AxisNames, axis: int = 0, op: Reduction = "add") -> PyTree:
    """Reduces ``x`` as ``all_reduce`` does, but gives each device only its shard of the result.

    Args:
        x: ``Shards``, a local array in per-shard code, or a pytree of either.
        axis_name: One mesh axis or several.
        axis: The dimension to split. It must split evenly, or have the full size of a dimension
            that ``full_to_shard`` padded for this per-shard code.
        op: ``"add"``, ``"mean"``, ``"max"``, ``"min"`` or ``"mul"``.

    Returns:
        This device's shard of the reduction, with the structure of ``x``.

    Raises:
        ValueError: If the dimension splits unevenly, or its padding would be ambiguous.

    Examples:
        >>> with jax.set_mesh(spmd.make_mesh(data=2)):
        ...     rows = spmd.full_to_shard(jnp.array([[1, 2], [10, 20]]), jax.P("data"))
        ...     sums = spmd.reduce_scatter(rows, "data", axis=1)
        ...     print(sums.shape, spmd.shard_to_full(sums, jax.P(None, "data")))
        (1, 1) [[11 22]]
    """
    axes = _resolve_reduction_axes(axis_name)

    def scatter_leaf(leaf: ArrayLike) -> jax.Array:
        operand = _to_result_dtype(leaf, op)
        (dim,) = canonicalize_axes(operand, axis)
        return _reduce_scatter(_pad_to_multiple(operand, axes, dim), axes, dim, op)

    return jax.tree.map(scatter_leaf, x)


@takes_shards
def all_gather(x: PyTree, axis_name: AxisNames, axis: int = 0, *, varying: bool = False) -> PyTree:
    """Concatenates the shards of all devices along ``axis_name``, and gives each the result.

    Args:
        x: ``Shards``, a local array in per-shard code, or a pytree of either.
        axis_name: One mesh axis or several.
        axis: The dimension to concatenate along.
        varying: Whether to type the result as varying over ``axis_name``, as ``lax.all_gather``
            does, and not as replicated. Use it for split weights that only meet per-shard data:
            their gradient is then one reduce-scatter, not an all-reduce of the full array.

    Returns:
        The concatenation, with the structure of ``x``, and without the padding that
        ``full_to_shard`` added.

    Examples:
        >>> with jax.set_mesh(spmd.make_mesh(data=4)):
        ...     shards = spmd.full_to_shard(jnp.arange(6), jax.P("data"), pad="zeros")
        ...     print(shards.shape, spmd.all_gather(shards, "data").shape)
        (2,) (6,)
    """
    axes = resolve_bound_axes(axis_name)

    def gather_leaf(leaf: jax.Array) -> jax.Array:
        (dim,) = canonicalize_axes(leaf, axis)
        gathered = all_gather_padded(jnp.asarray(leaf), axes, dim, varying)
        padded = find_padded_dim(axes, np.shape(leaf), dim)
        return gathered if padded is None else lax.slice_in_dim(gathered, 0, padded.full, axis=dim)

    return jax.tree.map(gather_leaf, x)


def all_gather_padded(x: jax.Array, axes: BoundAxes, dim: int, varying: bool = False) -> jax.Array:
    """Gathers one local array as ``all_gather`` does, but keeps any padding."""
    if not axes:
        return x
    to = "invarying" if tracks_vma(axes) and not varying else "varying"
    return lax.all_gather(cast_to_varying(x, axes), axes, axis=dim, tiled=True, to=to)


def permute_devices(x: jax.Array, axes: BoundAxes, pairs: Sequence[tuple[int, int]]) -> jax.Array:
    """Sends ``x`` from each source to its target. A device that is not a target gets zeros."""
    if not axes or not pairs:
        return x if pairs else jnp.zeros_like(cast_to_varying(x, axes))
    # lax numbers the devices in the mesh's order of axes, and ignores or refuses any other
    # (test_ppermute_numbers_devices_in_mesh_order).
    names = jax.sharding.get_abstract_mesh().axis_names
    mesh_order = tuple(sorted(axes, key=lambda axis: names.index(axis) if axis in names else -1))
    grid = np.arange(axis_size(axes)).reshape([axis_size((axis,)) for axis in mesh_order])
    lax_ids = grid.transpose([mesh_order.index(axis) for axis in axes]).ravel().tolist()
    permutation = [(lax_ids[source], lax_ids[target]) for source, target in pairs]
    return lax.ppermute(cast_to_varying(x, axes), mesh_order, permutation)


def _resolve_reduction_axes(axis_name: AxisNames) -> BoundAxes:
    """Returns the bound axes, or raises if they hold padding that the user may not know of."""
    axes, context = resolve_bound_axes(axis_name), get_shard_context()
    if context is not None and not context.flags.has_masked:
        for sharded in context.sharded_dims_over(axes):
            if sharded.auto_padded:
                raise ValueError(
                    f"The batch of {sharded.full} splits unevenly over {sharded.axes}, so padding "
                    "could reach this reduction. Mask it with spmd.valid_mask, or pass an even "
                    "batch."
                )
    return axes


def _to_result_dtype(x: ArrayLike, op: str) -> jax.Array:
    """Checks that ``op`` applies to ``x``, and casts ``x`` to the dtype of the reduction."""
    if op not in LOCAL_REDUCERS:
        raise ValueError(f"op is {op!r}. Pass {' or '.join(map(repr, LOCAL_REDUCERS))}.")
    x = jnp.asarray(x)
    if op in ("max", "min"):
        if jnp.iscomplexobj(x):
            raise TypeError(f"op is {op!r}, but x has dtype {x.dtype}, which has no order.")
        return x
    return x.astype(jnp.result_type(x, float if op == "mean" else int))


def _all_reduce(x: jax.Array, axes: BoundAxes, op: str) -> jax.Array:
    if not axes:
        return x
    if op in ("add", "mean"):
        total = lax.psum(cast_to_varying(upcast(x), axes), axes)
        return (total / axis_size(axes) if op == "mean" else total).astype(x.dtype)
    if op == "mul":
        return LOCAL_REDUCERS[op](upcast(all_gather_padded(x[None], axes, 0)), 0).astype(x.dtype)
    return _all_reduce_extremum(axes, op, cast_to_varying(upcast(x), axes)).astype(x.dtype)


def _reduce_scatter(x: jax.Array, axes: BoundAxes, dim: int, op: str) -> jax.Array:
    if not axes or op not in ("add", "mean"):
        return slice_local_shard(_all_reduce(x, axes, op), axes, dim)
    total = lax.psum_scatter(
        cast_to_varying(upcast(x), axes), axes, scatter_dimension=dim, tiled=True
    )
    return (total / axis_size(axes) if op == "mean" else total).astype(x.dtype)


def _pad_to_multiple(x: jax.Array, axes: BoundAxes, dim: int) -> jax.Array:
    """Pads ``dim`` to split evenly over ``axes``, if an input of its size was padded likewise."""
    size, num_shards, context = x.shape[dim], axis_size(axes), get_shard_context()
    padded = [d for d in (context.sharded_dims if context else ()) if d.axes == axes and d.padding]
    if size % num_shards == 0:
        if ambiguous := [d.full for d in padded if d.full + d.padding == size]:
            raise ValueError(
                f"Dimension {dim} of shape {x.shape} has the size that an input of {ambiguous[0]} "
                "rows was padded to, so it would be ambiguous which rows of its shards are "
                "padding. Pad that input before full_to_shard."
            )
        return x
    if not any(d.full == size for d in padded):
        raise ValueError(
            f"Dimension {dim} of shape {x.shape} splits unevenly over {num_shards} devices. "
            f"Pad it to a multiple of {num_shards}."
        )
    return jnp.pad(x, [(0, -size % num_shards if i == dim else 0) for i in range(x.ndim)])


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _all_reduce_extremum(axes: BoundAxes, op: str, x: jax.Array) -> jax.Array:
    """Computes ``lax.pmax`` or ``lax.pmin``, but propagates NaN and has a derivative."""
    reduce = lax.pmax if op == "max" else lax.pmin
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return reduce(x, axes)
    # XLA's reduction over devices drops NaN, so reduce integers that sort like the floats.
    key = total_order_key(x)
    limits = jnp.iinfo(key.dtype)
    best = reduce(jnp.where(jnp.isnan(x), limits.max if op == "max" else limits.min, key), axes)
    return lax.bitcast_convert_type(jnp.where(best < 0, best ^ limits.max, best), x.dtype)


@_all_reduce_extremum.defjvp
def _all_reduce_extremum_jvp(
    axes: BoundAxes, op: str, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, PyTree]:
    (x,), (tangent,) = primals, tangents
    best = _all_reduce_extremum(axes, op, x)
    if tangent.dtype == jax.dtypes.float0:
        return best, np.zeros(best.shape, jax.dtypes.float0)
    num_ties = lax.psum((x == best).astype(x.dtype), axes)
    return best, lax.psum(jnp.where(x == best, tangent, 0), axes) / num_ties

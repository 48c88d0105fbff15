"""Random keys that differ from shard to shard."""

from collections.abc import Collection

import jax

from flax_xla_ops._core.manual_axes import axis_index, axis_size, tracks_vma, varying_axes
from flax_xla_ops.spmd._shards.context import get_shard_context


def find_mask_axes(x: jax.Array, shared_dims: Collection[int] = ()) -> tuple[str, ...]:
    """The manual axes along which a random mask for ``x`` must differ.

    Those are the ones that ``x`` varies over, unless they split one of ``shared_dims``.
    """
    axes = jax.sharding.get_abstract_mesh().manual_axes
    if tracks_vma(axes):
        axes = tuple(axis for axis in axes if axis in varying_axes(x))
    context = get_shard_context()
    for sharded_dim in context.sharded_dims if context else ():
        if (dim := sharded_dim.dim_in(x)) is not None and (
            dim in shared_dims or dim - x.ndim in shared_dims
        ):
            axes = tuple(axis for axis in axes if axis not in sharded_dim.axes)
    return axes


def fold_in_axes(key: jax.Array, axes: tuple[str, ...]) -> jax.Array:
    """``key``, or an array of typed keys, made to differ along ``axes``."""
    missing = tuple(
        axis for axis in axes if axis_size((axis,)) > 1 and axis not in varying_axes(key)
    )
    if not missing:
        return key
    if key.ndim and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):
        return jax.vmap(lambda one: fold_in_axes(one, missing))(key)
    return jax.random.fold_in(key, axis_index(missing))


def fold_in_only_axes(key: jax.Array, axes: tuple[str, ...]) -> jax.Array:
    """``fold_in_axes``, and the same along any other axes, even if ``key`` was not."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    if extra := tuple(axis for axis in manual if axis in varying_axes(key).difference(axes)):
        shared = jax.lax.pmax(jax.random.key_data(key), extra)
        key = jax.random.wrap_key_data(shared, impl=jax.random.key_impl(key))
    return fold_in_axes(key, axes)

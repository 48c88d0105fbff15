"""Random keys that differ from shard to shard."""

from collections.abc import Collection

import jax

from flax_xla_ops._core.dtypes import is_typed_key
from flax_xla_ops._core.manual_axes import axis_index, axis_size, tracks_vma, varying_axes
from flax_xla_ops.spmd._shards.context import get_shard_context


def find_mask_axes(x: jax.Array, shared_dims: Collection[int] = ()) -> tuple[str, ...]:
    """Returns the manual axes that a random mask for ``x`` must vary over.

    Those are the axes that ``x`` varies over, except any that split one of ``shared_dims``, along
    which the mask is broadcast. Under ``check_vma=False``, ``x`` is taken to vary over all.
    """
    axes = jax.sharding.get_abstract_mesh().manual_axes
    if tracks_vma(axes):
        axes = tuple(axis for axis in axes if axis in varying_axes(x))
    context = get_shard_context()
    for sharded in context.sharded_dims if context else ():
        dim = sharded.find_in(x)
        if dim is not None and (dim in shared_dims or dim - x.ndim in shared_dims):
            axes = tuple(axis for axis in axes if axis not in sharded.axes)
    return axes


def fold_in_axes(key: jax.Array, axes: tuple[str, ...]) -> jax.Array:
    """Makes a key, or an array of typed keys, vary over ``axes`` by folding in the device index."""
    missing = tuple(
        axis for axis in axes if axis_size((axis,)) > 1 and axis not in varying_axes(key)
    )
    if not missing:
        return key
    if key.ndim and is_typed_key(key):
        return jax.vmap(lambda one_key: fold_in_axes(one_key, missing))(key)
    return jax.random.fold_in(key, axis_index(missing))


def fold_in_only_axes(key: jax.Array, axes: tuple[str, ...]) -> jax.Array:
    """Makes ``key`` vary over ``axes``, and be replicated over every other manual axis."""
    manual_axes = jax.sharding.get_abstract_mesh().manual_axes
    if extra := tuple(axis for axis in manual_axes if axis in varying_axes(key).difference(axes)):
        shared = jax.lax.pmax(jax.random.key_data(key), extra)
        key = jax.random.wrap_key_data(shared, impl=jax.random.key_impl(key))
    return fold_in_axes(key, axes)

"""Random keys that differ from shard to shard."""

from collections.abc import Collection

import jax

from flax_xla_ops._core.mesh import varying_axes
from flax_xla_ops._core.region import current_region, tracks_varying, ways
from flax_xla_ops.spmd.replicas import position


def mask_axes(x: jax.Array, shared_dims: Collection[int] = ()) -> tuple[str, ...]:
    """The manual axes along which a random mask for ``x`` must differ.

    Those are the ones that ``x`` varies over, unless they split one of ``shared_dims``.
    """
    axes = jax.sharding.get_abstract_mesh().manual_axes
    if tracks_varying(axes):
        axes = tuple(axis for axis in axes if axis in varying_axes(x))
    region = current_region()
    for cut in region.cuts if region else ():
        if (dim := cut.dim_in(x)) is not None and (
            dim in shared_dims or dim - x.ndim in shared_dims
        ):
            axes = tuple(axis for axis in axes if axis not in cut.axes)
    return axes


def key_for(key: jax.Array, axes: tuple[str, ...]) -> jax.Array:
    """``key``, or an array of typed keys, made to differ along ``axes``."""
    missing = tuple(axis for axis in axes if ways((axis,)) > 1 and axis not in varying_axes(key))
    if not missing:
        return key
    if key.ndim and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):
        return jax.vmap(lambda one: key_for(one, missing))(key)
    return jax.random.fold_in(key, position(missing))


def key_exactly_for(key: jax.Array, axes: tuple[str, ...]) -> jax.Array:
    """``key_for``, and the same along any other axes, even if ``key`` was not."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    if extra := tuple(axis for axis in manual if axis in varying_axes(key).difference(axes)):
        shared = jax.lax.pmax(jax.random.key_data(key), extra)
        key = jax.random.wrap_key_data(shared, impl=jax.random.key_impl(key))
    return key_for(key, axes)

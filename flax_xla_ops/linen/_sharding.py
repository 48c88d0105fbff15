"""Layers that wrap ``spmd``'s sharding functions."""

from collections.abc import Collection
from dataclasses import KW_ONLY

import jax
from flax import linen
from flax.core import unfreeze

from flax_xla_ops import spmd
from flax_xla_ops._core.types import AxisNames, PyTree
from flax_xla_ops.spmd._shards.conversions import Pad


class Sharding(linen.Module):
    """Shards its input, and that input's gradient, over the mesh. It wraps ``spmd.shard``.

    Attributes:
        spec: For each leading dimension, the mesh axes that split it.
        grad_spec: The gradient's sharding, on Auto axes. The default is ``spec``.

    Examples:
        >>> from flax_xla_ops import linen
        >>> with jax.set_mesh(spmd.make_mesh(data=4)):
        ...     y = linen.Sharding(jax.P("data")).apply({}, jnp.ones((8, 3)))
        >>> y.addressable_shards[0].data.shape
        (2, 3)
    """

    spec: jax.P
    grad_spec: jax.P | None = None

    def __call__(self, x: PyTree) -> PyTree:
        """Returns ``x``, an array or a pytree of arrays, sharded by ``spec``."""
        return spmd.shard(x, self.spec, self.grad_spec)


class ReplicaId(linen.Module):
    """Returns this device's index along mesh axes. It wraps ``spmd.replica_id``.

    Attributes:
        axis_name: One mesh axis or several. The default is all of them, or in per-shard code all
            the manual ones.

    Examples:
        >>> from flax_xla_ops import linen
        >>> with jax.set_mesh(spmd.make_mesh(data=4)):
        ...     ids = linen.ReplicaId("data").apply({})
        ...     print(spmd.shard_to_full(ids.reshape(1), jax.P("data")))
        [0 1 2 3]
    """

    axis_name: AxisNames | None = None

    def __call__(self) -> jax.Array:
        """Returns an int32 scalar, as ``Shards`` if called under a mesh outside per-shard code."""
        return spmd.replica_id(self.axis_name)


class FullToShard(linen.Module):
    """Converts full arrays to ``Shards``, which our layers take. It wraps ``spmd.full_to_shard``.

    Attributes:
        spec: For each leading dimension, the mesh axes that split it. For a pytree of inputs, one
            spec for all or a pytree prefix of specs.
        pad: Pads an uneven split with ``"zeros"``, or with copies of the ``"edge"`` row.
        axis_names: The mesh axes that become manual. The default is all.

    Examples:
        >>> from flax_xla_ops import linen
        >>> with jax.set_mesh(spmd.make_mesh(data=4)):
        ...     linen.FullToShard(jax.P("data")).apply({}, jnp.ones((8, 3))).shape
        (2, 3)
    """

    spec: PyTree
    _: KW_ONLY
    pad: Pad = None
    axis_names: Collection[str] | None = None

    def __call__(self, x: PyTree) -> PyTree:
        """Returns ``Shards`` for each array in ``x``."""
        return spmd.full_to_shard(x, unfreeze(self.spec), pad=self.pad, axis_names=self.axis_names)


class ShardToFull(linen.Module):
    """Converts ``Shards`` to full arrays, without any padding. It wraps ``spmd.shard_to_full``.

    Attributes:
        spec: For each leading dimension, the mesh axes along which the shards are joined. For a
            pytree of inputs, one spec for all or a pytree prefix of specs.

    Examples:
        >>> from flax_xla_ops import linen
        >>> with jax.set_mesh(spmd.make_mesh(data=4)):
        ...     xs = spmd.full_to_shard(jnp.arange(6), jax.P("data"), pad="zeros")
        ...     print(linen.ShardToFull(jax.P("data")).apply({}, xs))
        [0 1 2 3 4 5]
    """

    spec: PyTree

    def __call__(self, x: PyTree, full_shape: PyTree = None) -> PyTree:
        """Returns a full array for each ``Shards`` in ``x``.

        ``full_shape`` is the result's shape, or a pytree of shapes. It is needed only if a padded
        dimension has changed its size.
        """
        return spmd.shard_to_full(x, unfreeze(self.spec), full_shape)

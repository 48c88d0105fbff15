"""Layers that wrap ``spmd``'s sharding functions."""

from collections.abc import Collection
from dataclasses import dataclass

import jax
from flax import nnx

from flax_xla_ops import spmd
from flax_xla_ops._core.manual_axes import to_axis_tuple
from flax_xla_ops._core.specs import check_is_spec, is_spec
from flax_xla_ops._core.types import AxisNames, PyTree
from flax_xla_ops.spmd._shards.conversions import Pad


class Sharding(nnx.Module):
    """Shards its input, and that input's gradient, over the mesh. It wraps ``spmd.shard``.

    Args:
        spec: For each leading dimension, the mesh axes that split it.
        grad_spec: The gradient's sharding, on Auto axes. The default is ``spec``.

    Examples:
        >>> with jax.set_mesh(spmd.make_mesh(data=4)):
        ...     y = nnx.Sharding(jax.P("data"))(jnp.ones((8, 3)))
        >>> y.addressable_shards[0].data.shape
        (2, 3)
    """

    def __init__(self, spec: jax.P, grad_spec: jax.P | None = None) -> None:
        check_is_spec("spec", spec)
        check_is_spec("grad_spec", spec if grad_spec is None else grad_spec)
        self.spec, self.grad_spec = spec, grad_spec

    def __call__(self, x: PyTree) -> PyTree:
        """Returns ``x``, an array or a pytree of arrays, sharded by ``spec``."""
        return spmd.shard(x, self.spec, self.grad_spec)


class ReplicaId(nnx.Module):
    """Returns this device's index along mesh axes. It wraps ``spmd.replica_id``.

    Args:
        axis_name: One mesh axis or several. The default is all of them, or in per-shard code all
            the manual ones.

    Examples:
        >>> with jax.set_mesh(spmd.make_mesh(data=4)):
        ...     ids = nnx.ReplicaId("data")()
        ...     print(spmd.shard_to_full(ids.reshape(1), jax.P("data")))
        [0 1 2 3]
    """

    def __init__(self, axis_name: AxisNames | None = None) -> None:
        self.axis_name = to_name_tuple(axis_name)

    def __call__(self) -> jax.Array:
        """Returns an int32 scalar, as ``Shards`` if called under a mesh outside per-shard code."""
        return spmd.replica_id(self.axis_name)


class FullToShard(nnx.Module):
    """Converts full arrays to ``Shards``, which our layers take. It wraps ``spmd.full_to_shard``.

    Args:
        spec: For each leading dimension, the mesh axes that split it. For a pytree of inputs, one
            spec for all or a pytree prefix of specs.
        pad: Pads an uneven split with ``"zeros"``, or with copies of the ``"edge"`` row.
        axis_names: The mesh axes that become manual. The default is all.

    Examples:
        >>> rows, rngs = jax.P("data"), nnx.Rngs(0)
        >>> block = nnx.Sequential(
        ...     nnx.FullToShard(rows),
        ...     nnx.Conv(3, 8, (3, 3), rngs=rngs),
        ...     nnx.BatchNorm(8, rngs=rngs),
        ...     nnx.ShardToFull(rows),
        ... )
        >>> with jax.set_mesh(spmd.make_mesh(data=4)):
        ...     nnx.jit(nnx.Sequential.__call__)(block, jnp.ones((8, 6, 6, 3))).shape
        (8, 6, 6, 8)
    """

    def __init__(
        self, spec: PyTree, *, pad: Pad = None, axis_names: Collection[str] | None = None
    ) -> None:
        self.spec = Specs.from_tree("spec", spec)
        self.pad, self.axis_names = pad, to_name_tuple(axis_names)

    def __call__(self, x: PyTree) -> PyTree:
        """Returns ``Shards`` for each array in ``x``."""
        return spmd.full_to_shard(x, self.spec.tree, pad=self.pad, axis_names=self.axis_names)


class ShardToFull(nnx.Module):
    """Converts ``Shards`` to full arrays, without any padding. It wraps ``spmd.shard_to_full``.

    Args:
        spec: For each leading dimension, the mesh axes along which the shards are joined. For a
            pytree of inputs, one spec for all or a pytree prefix of specs.

    Examples:
        >>> with jax.set_mesh(spmd.make_mesh(data=4)):
        ...     xs = spmd.full_to_shard(jnp.arange(6), jax.P("data"), pad="zeros")
        ...     print(nnx.ShardToFull(jax.P("data"))(xs))
        [0 1 2 3 4 5]
    """

    def __init__(self, spec: PyTree) -> None:
        self.spec = Specs.from_tree("spec", spec)

    def __call__(self, x: PyTree, full_shape: PyTree = None) -> PyTree:
        """Returns a full array for each ``Shards`` in ``x``.

        ``full_shape`` is the result's shape, or a pytree of shapes. It is needed only if a padded
        dimension has changed its size.
        """
        return spmd.shard_to_full(x, self.spec.tree, full_shape)


@dataclass(frozen=True)
class Specs:
    """A pytree of specs in a hashable form, which a module's static attributes need."""

    leaves: tuple[jax.P | None, ...]
    structure: jax.tree_util.PyTreeDef

    @classmethod
    def from_tree(cls, name: str, specs: PyTree) -> "Specs":
        """Flattens and checks ``specs``. ``name`` is the argument to blame in errors."""
        leaves, structure = jax.tree.flatten(specs, is_spec)
        for spec in leaves:
            check_is_spec(name, jax.P() if spec is None else spec)
        return cls(tuple(leaves), structure)

    @property
    def tree(self) -> PyTree:
        return self.structure.unflatten(self.leaves)

    def __repr__(self) -> str:
        return repr(self.tree)


def to_name_tuple(names: Collection[str] | None) -> tuple[str, ...] | None:
    """Returns axis names as a tuple, sorted if they came as a set."""
    if isinstance(names, set | frozenset):
        return tuple(sorted(names))
    return None if names is None else to_axis_tuple(names)

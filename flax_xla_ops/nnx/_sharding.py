"""``spmd``'s functions as layers."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import jax
from flax import nnx

from flax_xla_ops import spmd
from flax_xla_ops._core.manual_axes import to_axis_tuple
from flax_xla_ops._core.specs import check_is_spec, is_spec
from flax_xla_ops._core.types import AxisNames
from flax_xla_ops.spmd._shards.conversions import Pad


@dataclass(frozen=True)
class Specs:
    """A pytree of specs in a hashable form, as a module's static attributes must be."""

    leaves: tuple[jax.P | None, ...]
    structure: Any

    @classmethod
    def of(cls, name: str, specs: Any) -> "Specs":
        leaves, structure = jax.tree.flatten(specs, is_spec)
        for spec in leaves:
            check_is_spec(name, jax.P() if spec is None else spec)
        return cls(tuple(leaves), structure)

    @property
    def tree(self) -> Any:
        return self.structure.unflatten(self.leaves)

    def __repr__(self) -> str:
        return repr(self.tree)


def hashable_names(names: Collection[str] | None) -> tuple[str, ...] | None:
    if isinstance(names, set | frozenset):
        return tuple(sorted(names))
    return None if names is None else to_axis_tuple(names)


class Sharding(nnx.Module):
    """``spmd.shard``: lays its input out as ``spec`` says, and its gradient as ``grad_spec``."""

    def __init__(self, spec: jax.P, grad_spec: jax.P | None = None) -> None:
        check_is_spec("spec", spec)
        check_is_spec("grad_spec", spec if grad_spec is None else grad_spec)
        self.spec, self.grad_spec = spec, grad_spec

    def __call__(self, x: Any) -> Any:
        return spmd.shard(x, self.spec, self.grad_spec)


class ReplicaId(nnx.Module):
    """``spmd.replica_id``: returns this device's position along ``axis_name``."""

    def __init__(self, axis_name: AxisNames | None = None) -> None:
        self.axis_name = hashable_names(axis_name)

    def __call__(self) -> Any:
        return spmd.replica_id(self.axis_name)


class FullToShard(nnx.Module):
    """``spmd.full_to_shard``. Our layers take its result.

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
        self, spec: Any, *, pad: Pad = None, axis_names: Collection[str] | None = None
    ) -> None:
        self.spec = Specs.of("spec", spec)
        self.pad, self.axis_names = pad, hashable_names(axis_names)

    def __call__(self, x: Any) -> Any:
        return spmd.full_to_shard(x, self.spec.tree, pad=self.pad, axis_names=self.axis_names)


class ShardToFull(nnx.Module):
    """``spmd.shard_to_full``."""

    def __init__(self, spec: Any) -> None:
        self.spec = Specs.of("spec", spec)

    def __call__(self, x: Any, full_shape: Any = None) -> Any:
        return spmd.shard_to_full(x, self.spec.tree, full_shape)

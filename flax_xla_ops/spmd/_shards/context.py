"""What per-shard code knows about the whole arrays that its inputs were cut from."""

from collections.abc import Collection, Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.sharding import AbstractMesh


@dataclass(frozen=True)
class ShardedDim:
    """Dimension ``dim`` of an array of ``rank``, cut from ``full`` rows to ``local`` a device."""

    axes: tuple[str, ...]
    dim: int
    rank: int
    full: int
    local: int
    padding: int
    auto_padded: bool = False
    """Whether ``PerShard`` chose to pad, so that the code in it may not expect that."""

    @property
    def is_whole(self) -> bool:
        """Whether one device has it all."""
        return self.local == self.full and not self.padding

    def fits(self, x: Any) -> bool:
        """Whether ``x`` has that dimension still, as far as its shape tells."""
        return x.ndim == self.rank and x.shape[self.dim] == self.local

    def dim_in(self, x: Any) -> int | None:
        """Where that dimension lies in ``x``, which may have been resized, flattened or mapped."""
        if x.ndim == self.rank:
            return self.dim
        for dim in self.dim, self.dim + x.ndim - self.rank:
            if 0 <= dim < x.ndim and x.shape[dim] == self.local:
                return dim
        return 1 if x.ndim == 3 and 0 < self.dim < self.rank - 1 else None

    def inner_dim_in(self, x: Any) -> int | None:
        """``dim_in``, but a batch that ``vmap`` may have taken away is nowhere."""
        return None if self.dim == 0 and x.ndim != self.rank else self.dim_in(x)


@dataclass(frozen=True)
class Halo:
    """Arrays of ``rows`` along a dimension split over ``axes`` hold their neighbours' rows too."""

    axes: tuple[Hashable, ...]
    rows: int


@dataclass
class TraceFlags:
    """What per-shard code has done so far."""

    halos: set[Halo] = field(default_factory=set)
    has_masked: bool = False


@dataclass(frozen=True)
class ShardContext:
    """A stretch of per-shard code. With no mesh, there is one shard."""

    mesh: AbstractMesh
    """The mesh around it."""
    manual: frozenset[str]
    sharded_dims: tuple[ShardedDim, ...] = ()
    batch_axes: tuple[str, ...] | None = None
    """What statistics are taken over, if the caller chose."""
    state_sharded_dims: tuple[ShardedDim, ...] = ()
    """How parameters were cut. That says nothing about the activations."""
    halos: frozenset[Halo] = frozenset()
    flags: TraceFlags = field(default_factory=TraceFlags, compare=False, repr=False)

    def ordered(self, axes: Collection[str]) -> tuple[str, ...]:
        return tuple(axis for axis in self.mesh.axis_names if axis in axes)

    def sharded_dims_over(self, axes: Collection[Hashable]) -> list[ShardedDim]:
        return [
            sharded_dim
            for sharded_dim in self.sharded_dims
            if not set(sharded_dim.axes).isdisjoint(axes)
        ]

    def origins(self, axes: tuple[Hashable, ...], shape: Any, dim: int) -> list[ShardedDim] | None:
        """The cuts that ``dim`` of a local array may come from, if ``axes`` hold padding."""
        if not any(sharded_dim.padding for sharded_dim in self.sharded_dims_over(axes)):
            return None
        sharded_dims = [
            c
            for c in (*self.sharded_dims, *self.state_sharded_dims)
            if (c.axes, c.local) == (axes, shape[dim])
        ]
        return [
            sharded_dim
            for sharded_dim in sharded_dims
            if (sharded_dim.rank, sharded_dim.dim) == (len(shape), dim)
        ] or sharded_dims


# jit's cache sees this context, so a function is traced again for other padding.
_context = jax.make_user_context(None)


def get_shard_context() -> ShardContext | None:
    return _context.value


def use_shard_context(context: ShardContext) -> AbstractContextManager[Any]:
    return _context(context)

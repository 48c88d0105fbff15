"""The shard context: what per-shard code knows about the full arrays behind its inputs."""

from collections.abc import Collection, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TypeVar

import jax
from jax.sharding import AbstractMesh

from flax_xla_ops._core.types import BoundAxes, Shape

T = TypeVar("T")


@dataclass(frozen=True)
class ShardedDim:
    """One dimension of a full array that was split over mesh axes.

    Attributes:
        axes: The mesh axes that split it.
        dim: Its position in the array.
        rank: The rank of the array.
        full: Its size in the full array, without padding.
        local: Its size on each device.
        padding: The number of rows that were appended to make it split evenly.
        auto_padded: Whether ``PerShard`` added the padding, so that user code may not expect it.
    """

    axes: tuple[str, ...]
    dim: int
    rank: int
    full: int
    local: int
    padding: int
    auto_padded: bool = False

    @property
    def is_unsharded(self) -> bool:
        """Whether each device holds the full dimension, and no padding."""
        return self.local == self.full and not self.padding

    def is_present_in(self, x: jax.Array) -> bool:
        """Returns whether ``x`` still has this dimension, judging by its shape."""
        return x.ndim == self.rank and x.shape[self.dim] == self.local

    def find_in(self, x: jax.Array) -> int | None:
        """Locates this dimension in ``x``, which may have been resized, flattened or vmapped."""
        if x.ndim == self.rank:
            return self.dim
        for dim in self.dim, self.dim + x.ndim - self.rank:
            if 0 <= dim < x.ndim and x.shape[dim] == self.local:
                return dim
        # Spatial dimensions that were flattened into [batch, tokens, features].
        return 1 if x.ndim == 3 and 0 < self.dim < self.rank - 1 else None

    def find_non_batch_in(self, x: jax.Array) -> int | None:
        """Returns ``find_in(x)``, or ``None`` for a batch that ``vmap`` may have removed."""
        return None if self.dim == 0 and x.ndim != self.rank else self.find_in(x)


@dataclass(frozen=True)
class Halo:
    """Records that a dimension split over ``axes`` includes its halo if it has size ``rows``."""

    axes: BoundAxes
    rows: int


@dataclass
class TraceFlags:
    """What per-shard code has done so far in its trace.

    Attributes:
        halos: The halos that it has exchanged.
        has_masked: Whether it has called ``valid_mask``.
    """

    halos: set[Halo] = field(default_factory=set)
    has_masked: bool = False


@dataclass(frozen=True)
class ShardContext:
    """The static description of one piece of per-shard code. With no mesh, there is one shard.

    Attributes:
        mesh: The mesh outside the per-shard code.
        manual: The mesh axes that are manual inside it.
        sharded_dims: The dimensions of its inputs that are split.
        batch_axes: The mesh axes that batch statistics span, if the caller chose them.
        state_sharded_dims: The dimensions of module state that are split. They are separate
            because they say nothing about the activations.
        halos: The halos that its inputs already include.
        flags: The mutable record of the trace in progress.
    """

    mesh: AbstractMesh
    manual: frozenset[str]
    sharded_dims: tuple[ShardedDim, ...] = ()
    batch_axes: tuple[str, ...] | None = None
    state_sharded_dims: tuple[ShardedDim, ...] = ()
    halos: frozenset[Halo] = frozenset()
    flags: TraceFlags = field(default_factory=TraceFlags, compare=False, repr=False)

    def sort_axes(self, axes: Collection[str]) -> tuple[str, ...]:
        """Returns ``axes`` in the mesh's order."""
        return tuple(axis for axis in self.mesh.axis_names if axis in axes)

    def sharded_dims_over(self, axes: Collection[Hashable]) -> list[ShardedDim]:
        """Returns the input dimensions that any of ``axes`` splits."""
        return [d for d in self.sharded_dims if not set(d.axes).isdisjoint(axes)]

    def find_origins(self, axes: BoundAxes, shape: Shape, dim: int) -> list[ShardedDim] | None:
        """Returns the sharded dimensions that ``dim`` of a local array may come from.

        They match by local size, and by position too if any does. The result is ``None`` if
        nothing that ``axes`` split is padded, since the origin then makes no difference.
        """
        if not any(d.padding for d in self.sharded_dims_over(axes)):
            return None
        known = (*self.sharded_dims, *self.state_sharded_dims)
        same_size = [d for d in known if (d.axes, d.local) == (axes, shape[dim])]
        return [d for d in same_size if (d.rank, d.dim) == (len(shape), dim)] or same_size


# This context is part of jit's cache key, so a function is traced again for other padding.
_context = jax.make_user_context(None)


def get_shard_context() -> ShardContext | None:
    """Returns the context of the per-shard code that is running, or ``None`` outside any."""
    return _context.value


def use_shard_context(context: ShardContext) -> AbstractContextManager[object]:
    """Makes ``context`` the current shard context inside a ``with`` block."""
    return _context(context)


def merge_contexts(mesh: AbstractMesh, contexts: Sequence[ShardContext]) -> ShardContext:
    """Returns the union of ``contexts``, on ``mesh``. The last choice of batch axes wins."""
    batch_axes = [c.batch_axes for c in contexts if c.batch_axes is not None]
    return ShardContext(
        mesh,
        manual=frozenset(axis for c in contexts for axis in c.manual),
        sharded_dims=_unique(d for c in contexts for d in c.sharded_dims),
        batch_axes=batch_axes[-1] if batch_axes else None,
        state_sharded_dims=_unique(d for c in contexts for d in c.state_sharded_dims),
        halos=frozenset(halo for c in contexts for halo in c.halos),
    )


def _unique(items: Iterable[T]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(items))

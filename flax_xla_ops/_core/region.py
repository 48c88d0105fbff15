"""What per-shard code knows about the whole arrays that its inputs were cut from."""

from collections.abc import Collection, Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import jax
from jax import lax
from jax.sharding import AbstractMesh

from flax_xla_ops._core.mesh import vary_alike, varying_axes

AxisNames = str | tuple[str, ...] | list[str]


@dataclass(frozen=True)
class Cut:
    """Dimension ``dim`` of an array of ``rank``, cut from ``full`` rows to ``local`` a device."""

    axes: tuple[str, ...]
    dim: int
    rank: int
    full: int
    local: int
    padding: int
    unasked: bool = False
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
class Notes:
    """What per-shard code has done so far."""

    halos: set[Halo] = field(default_factory=set)
    has_masked: bool = False


@dataclass(frozen=True)
class Region:
    """A stretch of per-shard code. With no mesh, there is one shard."""

    mesh: AbstractMesh
    """The mesh around it."""
    manual: frozenset[str]
    cuts: tuple[Cut, ...] = ()
    batch_axes: tuple[str, ...] | None = None
    """What statistics are taken over, if the caller chose."""
    state_cuts: tuple[Cut, ...] = ()
    """How parameters were cut. That says nothing about the activations."""
    halos: frozenset[Halo] = frozenset()
    notes: Notes = field(default_factory=Notes, compare=False, repr=False)

    def ordered(self, axes: Collection[str]) -> tuple[str, ...]:
        return tuple(axis for axis in self.mesh.axis_names if axis in axes)

    def cuts_over(self, axes: Collection[Hashable]) -> list[Cut]:
        return [cut for cut in self.cuts if not set(cut.axes).isdisjoint(axes)]

    def origins(self, axes: tuple[Hashable, ...], shape: Any, dim: int) -> list[Cut] | None:
        """The cuts that ``dim`` of a local array may come from, if ``axes`` hold padding."""
        if not any(cut.padding for cut in self.cuts_over(axes)):
            return None
        cuts = [
            c for c in (*self.cuts, *self.state_cuts) if (c.axes, c.local) == (axes, shape[dim])
        ]
        return [cut for cut in cuts if (cut.rank, cut.dim) == (len(shape), dim)] or cuts


# jit's cache sees this context, so a function is traced again for other padding.
_region = jax.make_user_context(None)


def current_region() -> Region | None:
    return _region.value


def inside(region: Region) -> AbstractContextManager[Any]:
    return _region(region)


def as_names(axis_name: Any) -> tuple[Any, ...]:
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def check_known(name: str, given: Any, axes: Collection[Any], mesh: AbstractMesh) -> None:
    """Checks the ``axes`` that the argument ``name``, which is ``given``, mentions."""
    for axis in axes:
        if axis not in mesh.axis_names:
            raise ValueError(
                f"{name} is {given!r}, but the mesh has no axis {axis!r}. "
                f"Use one of {mesh.axis_names}."
            )
        if list(axes).count(axis) > 1:
            raise ValueError(f"{name} is {given!r}, which uses axis {axis!r} twice. Use it once.")


def bound_axes(axis_name: Any) -> tuple[Any, ...]:
    """The axes that a collective runs over. With no mesh, only ``vmap``'s are left."""
    names, mesh = as_names(axis_name), jax.sharding.get_abstract_mesh()
    bound = tuple(filter(is_bound, names))
    if not mesh.empty:
        of_mesh = [name for name in names if name in mesh.axis_names or name not in bound]
        check_known("axis_name", axis_name, of_mesh, mesh)
        if bound != names:
            raise ValueError(
                f"axis_name is {axis_name!r}, but this is not per-shard code over "
                f"{[name for name in names if name not in bound]}. Pass Shards from "
                "full_to_shard, or call it inside per_shard, with these among its axis_names."
            )
    return tuple(name for name in bound if name in mesh.manual_axes or lax.axis_size(name) != 1)


def is_bound(name: Hashable) -> bool:
    try:
        lax.axis_size(name)
    except NameError:
        return False
    return True


def ways(axes: tuple[Any, ...]) -> int:
    """How many devices lie along bound ``axes``."""
    return lax.axis_size(axes) if axes else 1


def tracks_varying(axes: tuple[Any, ...]) -> bool:
    """False under ``vmap`` and ``check_vma=False``, whose types never vary."""
    return bool(axes) and bool(varying_axes(lax.axis_index(axes)))


def varying_over(x: jax.Array, axes: tuple[Any, ...]) -> jax.Array:
    """lax's collectives refuse an operand that varies over only some of their axes."""
    return vary_alike([x], [axis for axis in axes if tracks_varying((axis,))])[0]

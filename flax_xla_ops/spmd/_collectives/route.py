"""``route``: sends and receives as transfers between devices."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from flax_xla_ops._core.arguments import IntPairs, to_hashable
from flax_xla_ops._core.manual_axes import axis_size, resolve_bound_axes, taken_axes, to_axis_tuple
from flax_xla_ops._core.specs import check_mesh_axes
from flax_xla_ops._core.types import AxisNames
from flax_xla_ops.spmd._collectives import mailbox
from flax_xla_ops.spmd._collectives.collectives import permute_devices
from flax_xla_ops.spmd._shards.per_shard import takes_shards
from flax_xla_ops.spmd._shards.shards import is_shards


@dataclass(frozen=True)
class _Route:
    name: str
    axes: tuple[str, ...]
    pairs: IntPairs
    sent: deque[Any] = field(default_factory=deque, compare=False)


# jit's cache sees this context, so a function is traced again for another route.
_routes = jax.make_user_context(())


@contextmanager
def route(name: str, axis_name: AxisNames, pairs: Sequence[tuple[int, int]]) -> Iterator[None]:
    """Makes ``xla_send`` and ``xla_recv`` of ``name`` a differentiable transfer between devices.

    Both must be in one piece of per-shard code, or the send must be given ``Shards``. Every device
    runs both. With no mesh, or one device, the receive returns what was sent.

    Args:
        name: The ``tensor_name`` that both ops are given.
        axis_name: The mesh axes along which the devices are numbered.
        pairs: ``(source, target)`` positions. A device that is no target receives zeros.

    Examples:
        >>> with jax.set_mesh(spmd.make_mesh(d=4)), spmd.route("x", "d", [(0, 1), (1, 3)]):
        ...     xla_send(spmd.full_to_shard(jnp.array([5, 6, 7, 8]), jax.P("d")), "x")
        ...     print(spmd.shard_to_full(xla_recv("int32", "x", [1]), jax.P("d")))
        [0 5 0 6]
    """
    if not (mesh := jax.sharding.get_abstract_mesh()).empty:
        check_mesh_axes("axis_name", axis_name, to_axis_tuple(axis_name), mesh)
    opened = _Route(name, to_axis_tuple(axis_name), _checked(pairs))
    with _routes((opened, *_routes.value)):
        yield
    if opened.sent:
        opened.sent.clear()
        raise ValueError(f"{name!r} was sent, but never received. Call xla_recv under its route.")


def send(x: Any, name: str) -> None:
    found = _route_of(name)
    if found and (is_shards(x) or _is_per_shard()):
        found.sent.append(_transferred(x, found))
    else:
        mailbox.post(x, name)


def receive(name: str, kind: jax.ShapeDtypeStruct) -> Any:
    found = _route_of(name)
    if not found or not (found.sent or _is_per_shard()):
        return mailbox.fetch(name, kind)
    if not found.sent:
        raise ValueError(
            f"The receive of {name!r} has no sender. Call xla_send before it, on every device, "
            "under the same route."
        )
    mailbox.check_received(name, found.sent[0], kind)
    return found.sent.popleft()


def _route_of(name: str) -> _Route | None:
    return next((found for found in _routes.value if found.name == name), None)


def _is_per_shard() -> bool:
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.empty or bool(taken_axes(mesh))


def _checked(pairs: Any) -> IntPairs:
    table = (
        np.array(to_hashable(list(pairs)), object).reshape(-1, 2) if np.size(pairs) % 2 == 0 else ()
    )
    valid = len(table) == len(pairs) and all(
        isinstance(x, int | np.integer) and x >= 0 for x in np.ravel(table)
    )
    if not valid or any(len(set(column)) != len(table) for column in np.transpose(table)):
        raise ValueError(
            f"pairs is {pairs!r}. Pass a list of (source, target) positions, in which no device "
            "is a source twice or a target twice."
        )
    return to_hashable(table)


@takes_shards
def _transferred(x: jax.Array, found: _Route) -> jax.Array:
    axes = resolve_bound_axes(found.axes)
    if jax.sharding.get_abstract_mesh().size <= 1:
        return x
    if np.max(found.pairs, initial=0) >= axis_size(axes):
        raise ValueError(
            f"The route of {found.name!r} has pairs {found.pairs}, but only {axis_size(axes)} devices "
            f"lie along {axes}. Number them from 0."
        )
    return permute_devices(x, axes, found.pairs)

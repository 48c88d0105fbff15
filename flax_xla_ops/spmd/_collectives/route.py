"""Turns matching sends and receives into transfers between devices."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import jax
import numpy as np

from flax_xla_ops._core.arguments import IntPairs, to_hashable
from flax_xla_ops._core.manual_axes import (
    axis_size,
    bound_mesh_axes,
    resolve_bound_axes,
    to_axis_tuple,
)
from flax_xla_ops._core.specs import check_mesh_axes
from flax_xla_ops._core.types import AxisNames, PyTree
from flax_xla_ops.spmd._collectives import mailbox
from flax_xla_ops.spmd._collectives.collectives import permute_devices
from flax_xla_ops.spmd._shards.per_shard import takes_shards
from flax_xla_ops.spmd._shards.shards import Shards, is_shards


@dataclass(frozen=True)
class _Route:
    """An open ``route``. ``sent`` holds the transferred values that await their receive."""

    name: str
    axes: tuple[str, ...]
    pairs: IntPairs
    sent: deque[jax.Array | Shards] = field(default_factory=deque, compare=False)


# This context is part of jit's cache key, so a function is traced again for another route.
_routes = jax.make_user_context(())


@contextmanager
def route(name: str, axis_name: AxisNames, pairs: Sequence[tuple[int, int]]) -> Iterator[None]:
    """Makes ``xla_send`` and ``xla_recv`` of ``name`` a differentiable transfer between devices.

    Both must be in the same per-shard function, or the send must be given ``Shards``. Every device
    runs both. With no mesh, or one device, the receive returns what was sent.

    Args:
        name: The ``tensor_name`` that both ops are given.
        axis_name: The mesh axes along which the devices are numbered.
        pairs: ``(source, target)`` positions. A device that is not a target receives zeros.

    Yields:
        Nothing. The route is open inside the ``with`` block.

    Raises:
        ValueError: If a device is a source twice or a target twice, or if the block ends with a
            send that was never received.

    Examples:
        >>> with jax.set_mesh(spmd.make_mesh(d=4)), spmd.route("x", "d", [(0, 1), (1, 3)]):
        ...     xla_send(spmd.full_to_shard(jnp.array([5, 6, 7, 8]), jax.P("d")), "x")
        ...     print(spmd.shard_to_full(xla_recv("int32", "x", [1]), jax.P("d")))
        [0 5 0 6]
    """
    if not (mesh := jax.sharding.get_abstract_mesh()).empty:
        check_mesh_axes("axis_name", axis_name, to_axis_tuple(axis_name), mesh)
    active = _Route(name, to_axis_tuple(axis_name), _parse_pairs(pairs))
    with _routes((active, *_routes.value)):
        yield
    if active.sent:
        active.sent.clear()
        raise ValueError(f"{name!r} was sent, but never received. Call xla_recv under its route.")


def send(x: PyTree, name: str) -> None:
    """Sends ``x`` over the open route ``name`` if one applies, or else to the host mailbox."""
    active = _find_route(name)
    if active and (is_shards(x) or _is_per_shard()):
        active.sent.append(_transfer(x, active))
    else:
        mailbox.send(x, name)


def receive(name: str, expected: jax.ShapeDtypeStruct) -> PyTree:
    """Returns the oldest value sent as ``name``, from its route or else the host mailbox."""
    active = _find_route(name)
    if not active or not (active.sent or _is_per_shard()):
        return mailbox.receive(name, expected)
    if not active.sent:
        raise ValueError(
            f"The receive of {name!r} has no sender. Call xla_send before it, on every device, "
            "under the same route."
        )
    mailbox.check_same_type(name, active.sent[0], expected)
    return active.sent.popleft()


def _find_route(name: str) -> _Route | None:
    return next((r for r in _routes.value if r.name == name), None)


def _is_per_shard() -> bool:
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.empty or bool(bound_mesh_axes(mesh))


def _parse_pairs(pairs: Sequence[tuple[int, int]]) -> IntPairs:
    table = np.empty((0, 2), object)
    if np.size(pairs) % 2 == 0:
        table = np.array(to_hashable(list(pairs)), object).reshape(-1, 2)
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
def _transfer(x: jax.Array, active: _Route) -> jax.Array:
    axes = resolve_bound_axes(active.axes)
    if jax.sharding.get_abstract_mesh().size <= 1:
        return x
    if np.max(active.pairs, initial=0) >= axis_size(axes):
        raise ValueError(
            f"The route of {active.name!r} has pairs {active.pairs}, but there are only "
            f"{axis_size(axes)} devices along {axes}. Number them from 0."
        )
    return permute_devices(x, axes, active.pairs)

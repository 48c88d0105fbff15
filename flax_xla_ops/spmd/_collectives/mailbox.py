"""First-in, first-out mailboxes on the host, between separately compiled computations."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback

from flax_xla_ops._core.manual_axes import axis_index, match_vma
from flax_xla_ops.spmd._annotations import shard
from flax_xla_ops.spmd._shards.per_shard import per_shard, takes_shards

_WHOLE = -1
"""In place of a replica id, for code that is not per shard."""
_boxes: defaultdict[tuple[str, int], deque[np.ndarray]] = defaultdict(deque)
_sent_per_shard: set[str] = set()
_arrival = threading.Condition()
_timeout = jax.make_user_context(10.0)


@contextmanager
def receive_timeout(seconds: float) -> Iterator[None]:
    """Sets how long a receive from the host mailbox waits. The default is 10 seconds."""
    if not 0 <= seconds <= threading.TIMEOUT_MAX:
        raise ValueError(f"seconds is {seconds!r}. Pass a finite number that is not negative.")
    with _timeout(float(seconds)):
        yield


@takes_shards
def post(x: jax.Array, name: str) -> None:
    """Leaves ``x`` in the mailbox ``name``. In per-shard code each device has its own."""
    if jax.sharding.get_abstract_mesh().manual_axes:
        _sent_per_shard.add(name)
    # On JAX 0.10 a callback is given only the first shard of a split array.
    whole = shard(lax.stop_gradient(x), jax.P())
    io_callback(partial(_put, name), None, _owner(), whole, ordered=True)


def fetch(name: str, kind: jax.ShapeDtypeStruct) -> jax.Array:
    """Waits for the oldest array in the mailbox ``name``."""
    take, owner = partial(_take, name, kind, _timeout.value), _owner()
    if not isinstance(owner, jax.core.Tracer):  # so that errors keep their type
        jax.effects_barrier()
        return jnp.asarray(take(owner))
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.manual_axes and name not in _sent_per_shard:
        raise ValueError(
            f"The receive of {name!r} has no sender in per-shard code. Between devices, call "
            "xla_send first and both under spmd.route."
        )
    if mesh.empty or mesh.manual_axes:
        return match_vma([io_callback(take, kind, owner, ordered=True), owner])[0]
    if jax.process_count() > 1:
        raise NotImplementedError(
            f"The mailbox {name!r} is one process's, but this run has several. Use spmd.route."
        )
    # Were one device to fail alone, the others would wait for it until XLA aborts the process.
    queues: list[SimpleQueue[Any]] = [SimpleQueue() for _ in range(mesh.size)]
    relay = partial(_relayed, take, queues)
    receive = per_shard(lambda: io_callback(relay, kind, axis_index(mesh.axis_names), ordered=True))
    return receive().stacked


def check_received(name: str, sent: Any, kind: jax.ShapeDtypeStruct) -> None:
    if (sent.shape, sent.dtype) != (kind.shape, kind.dtype):
        raise ValueError(
            f"{name!r} was sent as {sent.dtype}{list(sent.shape)}, but is received as "
            f"{kind.dtype}{list(kind.shape)}. Give both ends one dtype and shape."
        )


def _owner() -> jax.Array:
    manual = jax.sharding.get_abstract_mesh().manual_axes
    return axis_index(manual) if manual else lax.iota("int32", 1).sum() + _WHOLE


def _put(name: str, owner: Any, x: Any) -> None:
    with _arrival:
        _boxes[name, int(owner)].append(np.array(x))
        _arrival.notify_all()


def _take(name: str, kind: jax.ShapeDtypeStruct, seconds: float, owner: Any) -> np.ndarray:
    key = (name, int(owner))
    with _arrival:
        if not _arrival.wait_for(lambda: key in _boxes, seconds):
            raise TimeoutError(
                f"The receive of {name!r} timed out after {seconds:g} s with no sender. Send "
                "first, or from another thread, and from per-shard code only if that receives. "
                "Between devices use spmd.route; to wait longer, spmd.receive_timeout."
            )
        check_received(name, _boxes[key][0], kind)
        oldest = _boxes[key].popleft()
        if not _boxes[key]:
            del _boxes[key]
        return oldest


def _relayed(take: Callable[[int], Any], queues: Sequence[SimpleQueue[Any]], device: Any) -> Any:
    """The first device takes an array, and every device returns it or raises its error."""
    if int(device) == 0:
        try:
            outcome = take(_WHOLE)
        except (TimeoutError, ValueError) as error:
            outcome = error
        for queue in queues:
            queue.put(outcome)
    outcome = queues[int(device)].get()
    if isinstance(outcome, Exception):
        raise outcome
    return outcome

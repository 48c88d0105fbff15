"""First-in, first-out mailboxes on the host, between separately compiled computations."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback

from flax_xla_ops._core.manual_axes import axis_index, match_vma
from flax_xla_ops.spmd._annotations import shard
from flax_xla_ops.spmd._shards.per_shard import per_shard, takes_shards
from flax_xla_ops.spmd._shards.shards import Shards

_Outcomes = SimpleQueue[np.ndarray | Exception]

_NOT_PER_SHARD = -1
"""The owner of a mailbox outside per-shard code. Inside it, the owner is a replica id."""

_mailboxes: defaultdict[tuple[str, int], deque[np.ndarray]] = defaultdict(deque)
"""The arrays that wait to be received, by name and owner."""

_sent_per_shard: set[str] = set()
_arrival = threading.Condition()
_timeout = jax.make_user_context(10.0)


@contextmanager
def receive_timeout(seconds: float) -> Iterator[None]:
    """Sets how long ``xla_recv`` and ``xla_recv_from_host`` wait for the host mailbox.

    Args:
        seconds: The time after which a receive raises. Outside this context it is 10 seconds.

    Yields:
        Nothing. The timeout applies to receives that are called or traced in the ``with`` block.

    Raises:
        ValueError: If ``seconds`` is negative or not finite.

    Examples:
        >>> with spmd.receive_timeout(0.01):
        ...     xla_recv("int32", "unsent", [1])  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        TimeoutError: The receive of 'unsent' timed out after 0.01 s with no sender...
    """
    if not 0 <= seconds <= threading.TIMEOUT_MAX:
        raise ValueError(f"seconds is {seconds!r}. Pass a finite number that is not negative.")
    with _timeout(float(seconds)):
        yield


@takes_shards
def send(x: jax.Array, name: str) -> None:
    """Appends ``x`` to the mailbox ``name``. In per-shard code each device has its own."""
    if jax.sharding.get_abstract_mesh().manual_axes:
        _sent_per_shard.add(name)
    # On JAX 0.10 a callback is given only the first shard of a split array.
    replicated = shard(lax.stop_gradient(x), jax.P())
    io_callback(partial(_put, name), None, _get_owner(), replicated, ordered=True)


def receive(name: str, expected: jax.ShapeDtypeStruct) -> jax.Array:
    """Removes and returns the oldest array in the mailbox ``name``, waiting if it is empty."""
    take, owner = partial(_take, name, expected, _timeout.value), _get_owner()
    if not isinstance(owner, jax.core.Tracer):
        # A callback would wrap any error in JAX's own exception type.
        jax.effects_barrier()
        return jnp.asarray(take(owner))
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.manual_axes and name not in _sent_per_shard:
        raise ValueError(
            f"The receive of {name!r} has no sender in per-shard code. Between devices, call "
            "xla_send first and both under spmd.route."
        )
    if mesh.empty or mesh.manual_axes:
        return match_vma([io_callback(take, expected, owner, ordered=True), owner])[0]
    if jax.process_count() > 1:
        raise NotImplementedError(
            f"The mailbox {name!r} belongs to one process, but this run has several. "
            "Use spmd.route."
        )
    # All devices must fail together, or the others would wait until XLA aborts the process.
    queues: list[_Outcomes] = [SimpleQueue() for _ in range(mesh.size)]
    callback = partial(_take_and_broadcast, take, queues)
    receive = per_shard(
        lambda: io_callback(callback, expected, axis_index(mesh.axis_names), ordered=True)
    )
    return receive().stacked


def check_same_type(
    name: str, sent: np.ndarray | jax.Array | Shards, expected: jax.ShapeDtypeStruct
) -> None:
    """Raises unless the array sent as ``name`` has the expected shape and dtype."""
    if (sent.shape, sent.dtype) != (expected.shape, expected.dtype):
        raise ValueError(
            f"{name!r} was sent as {sent.dtype}{list(sent.shape)}, but is received as "
            f"{expected.dtype}{list(expected.shape)}. Give both ends one dtype and shape."
        )


def _get_owner() -> jax.Array:
    manual = jax.sharding.get_abstract_mesh().manual_axes
    return axis_index(manual) if manual else lax.iota("int32", 1).sum() + _NOT_PER_SHARD


def _put(name: str, owner: jax.Array, x: jax.Array) -> None:
    with _arrival:
        _mailboxes[name, int(owner)].append(np.array(x))
        _arrival.notify_all()


def _take(
    name: str, expected: jax.ShapeDtypeStruct, seconds: float, owner: jax.Array | int
) -> np.ndarray:
    key = (name, int(owner))
    with _arrival:
        if not _arrival.wait_for(lambda: key in _mailboxes, seconds):
            raise TimeoutError(
                f"The receive of {name!r} timed out after {seconds:g} s with no sender. Send "
                "first, or from another thread, and from per-shard code only if that receives. "
                "Between devices use spmd.route; to wait longer, spmd.receive_timeout."
            )
        check_same_type(name, _mailboxes[key][0], expected)
        oldest = _mailboxes[key].popleft()
        if not _mailboxes[key]:
            del _mailboxes[key]
        return oldest


def _take_and_broadcast(
    take: Callable[[int], np.ndarray], queues: Sequence[_Outcomes], device: jax.Array
) -> np.ndarray:
    """Takes an array on the first device. Every device returns it, or raises the same error."""
    outcome: np.ndarray | Exception
    if int(device) == 0:
        try:
            outcome = take(_NOT_PER_SHARD)
        except (TimeoutError, ValueError) as error:
            outcome = error
        for queue in queues:
            queue.put(outcome)
    outcome = queues[int(device)].get()
    if isinstance(outcome, Exception):
        raise outcome
    return outcome

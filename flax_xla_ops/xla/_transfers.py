"""Sends and receives, paired by name."""

import jax
from jax.typing import ArrayLike, DTypeLike

from flax_xla_ops import spmd
from flax_xla_ops._core.types import PyTree
from flax_xla_ops.spmd._collectives import mailbox, route
from flax_xla_ops.spmd._shards.shards import is_shards
from flax_xla_ops.xla._arguments import checks as check
from flax_xla_ops.xla._arguments.types import StaticInts
from flax_xla_ops.xla._decorators import xla_op_across_devices


@xla_op_across_devices
def xla_send(tensor: ArrayLike | spmd.Shards, tensor_name: str, name: str | None = None) -> None:
    """Sends ``tensor`` to the ``xla_recv`` with the same ``tensor_name``.

    Under ``spmd.route`` it goes from device to device, and has a gradient. Otherwise it waits in
    a first-in, first-out mailbox on the host, for another computation of this process.

    Args:
        tensor: An array, or ``Shards``.
        tensor_name: The name that pairs this send with a receive.
        name: An optional ``jax.named_scope`` for the op.

    Examples:
        >>> jax.jit(lambda x: xla_send(2 * x, "doubled"))(jnp.arange(3))
        >>> print(jax.jit(lambda: xla_recv("int32", "doubled", [3]) + 1)())
        [1 3 5]
    """
    route.send(_check_array_or_shards("tensor", tensor), check.string("tensor_name", tensor_name))


@xla_op_across_devices
def xla_recv(
    dtype: DTypeLike, tensor_name: str, shape: StaticInts, name: str | None = None
) -> PyTree:
    """Receives the oldest tensor that ``xla_send`` sent under ``tensor_name``.

    Args:
        dtype: The dtype that was sent.
        tensor_name: The name that pairs this receive with a send.
        shape: The shape that was sent. For ``Shards``, it is the local shape.
        name: An optional ``jax.named_scope`` for the op.

    Returns:
        The array, or ``Shards`` if ``Shards`` were sent under ``spmd.route``.

    Raises:
        TimeoutError: If nothing reaches the mailbox within ``spmd.receive_timeout``. Compiled code
            raises ``jax.errors.JaxRuntimeError`` instead.

    Examples:
        >>> with jax.set_mesh(spmd.make_mesh(d=2)), spmd.route("x", "d", [(0, 1), (1, 0)]):
        ...     xla_send(spmd.full_to_shard(jnp.array([5, 6]), jax.P("d")), "x")
        ...     print(spmd.shard_to_full(xla_recv("int32", "x", [1]), jax.P("d")))
        [6 5]
    """
    tensor_name = check.string("tensor_name", tensor_name)
    return route.receive(tensor_name, _check_shape_and_dtype(shape, "dtype", dtype))


@xla_op_across_devices
def xla_send_to_host(input: ArrayLike | spmd.Shards, key: str, name: str | None = None) -> None:
    """Puts ``input`` in the host mailbox, where Python reads it with ``xla_recv_from_host``.

    Args:
        input: An array, or ``Shards``. It gets no gradient.
        key: The name that pairs this send with a receive.
        name: An optional ``jax.named_scope`` for the op.

    Examples:
        >>> jax.jit(lambda x: xla_send_to_host(x.sum(), "total"))(jnp.arange(4))
        >>> print(xla_recv_from_host("int32", [], "total"))
        6
    """
    mailbox.send(_check_array_or_shards("input", input), check.string("key", key))


@xla_op_across_devices
def xla_recv_from_host(
    Toutput: DTypeLike, shape: StaticInts, key: str, name: str | None = None
) -> jax.Array:
    """Waits for an array in the host mailbox, where Python puts it with ``xla_send_to_host``.

    Args:
        Toutput: The dtype that was sent.
        shape: The shape that was sent.
        key: The name that pairs this receive with a send.
        name: An optional ``jax.named_scope`` for the op.

    Returns:
        The oldest array that was sent under ``key``.

    Raises:
        TimeoutError: As in ``xla_recv``.

    Examples:
        >>> xla_send_to_host(jnp.array([10, 20]), "bias")
        >>> print(jax.jit(lambda x: x + xla_recv_from_host("int32", [2], "bias"))(1))
        [11 21]
    """
    key = check.string("key", key)
    return mailbox.receive(key, _check_shape_and_dtype(shape, "Toutput", Toutput))


def _check_array_or_shards(name: str, value: ArrayLike | spmd.Shards) -> PyTree:
    return value if is_shards(value) else check.array(name, value)


def _check_shape_and_dtype(
    shape: StaticInts, dtype_name: str, dtype: DTypeLike
) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(
        check.constant("shape", shape, [None], minimum=0),
        jax.dtypes.canonicalize_dtype(check.dtype(dtype_name, dtype)),
    )

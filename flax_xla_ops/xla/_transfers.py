"""Sends and receives, paired by name."""

from typing import Any

import jax

from flax_xla_ops.spmd._collectives import mailbox, route
from flax_xla_ops.spmd._shards.shards import is_shards
from flax_xla_ops.xla._arguments import checks as check
from flax_xla_ops.xla._decorators import xla_op_across_devices


@xla_op_across_devices
def xla_send(tensor: Any, tensor_name: str, name: str | None = None) -> None:
    """Sends ``tensor`` to the ``xla_recv`` of the same ``tensor_name``.

    Under ``spmd.route`` it goes from device to device, and has a gradient. Otherwise it waits in
    a first-in, first-out mailbox on the host, for another computation of this process.

    Examples:
        >>> jax.jit(lambda x: xla_send(2 * x, "doubled"))(jnp.arange(3))
        >>> print(jax.jit(lambda: xla_recv("int32", "doubled", [3]) + 1)())
        [1 3 5]
    """
    route.send(_sent("tensor", tensor), _text("tensor_name", tensor_name))


@xla_op_across_devices
def xla_recv(dtype: Any, tensor_name: str, shape: Any, name: str | None = None) -> Any:
    """Receives the oldest tensor that ``xla_send`` sent under ``tensor_name``.

    It raises if nothing arrives within ``spmd.receive_timeout``.
    """
    return route.receive(_text("tensor_name", tensor_name), _kind("dtype", dtype, shape))


@xla_op_across_devices
def xla_send_to_host(input: Any, key: str, name: str | None = None) -> None:
    """Leaves ``input`` in the host mailbox. Python reads it with ``xla_recv_from_host``."""
    mailbox.post(_sent("input", input), _text("key", key))


@xla_op_across_devices
def xla_recv_from_host(Toutput: Any, shape: Any, key: str, name: str | None = None) -> jax.Array:
    """Waits for an array in the host mailbox. Python writes it with ``xla_send_to_host``."""
    return mailbox.fetch(_text("key", key), _kind("Toutput", Toutput, shape))


def _sent(name: str, value: Any) -> Any:
    return value if is_shards(value) else check.array(name, value)


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str | bytes):
        raise TypeError(f"{name} is {value!r}. Pass a string.")
    return value.decode() if isinstance(value, bytes) else value


def _kind(name: str, dtype: Any, shape: Any) -> jax.ShapeDtypeStruct:
    sizes = check.constant("shape", shape, [None], least=0)
    return jax.ShapeDtypeStruct(sizes, jax.dtypes.canonicalize_dtype(check.dtype_of(name, dtype)))

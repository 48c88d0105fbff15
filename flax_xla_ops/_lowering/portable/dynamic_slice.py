"""Dynamic slices and updates that XLA runs in place, in both passes of a loop."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import primitives

from flax_xla_ops._core.jaxprs import call_replacing_primitive
from flax_xla_ops._core.meshes import auto_partition
from flax_xla_ops._core.primitives.linear_map import linear_map
from flax_xla_ops._core.specs import inherit_spec
from flax_xla_ops._lowering.portable.fusion import fusion_barrier, fusion_barrier_with_token
from flax_xla_ops._lowering.portable.sharded_slice import (
    Dims,
    Starts,
    find_sliced_dims,
    read_block,
    write_block,
)


@partial(jax.jit, static_argnums=(2, 3))
def read_slice(operand: jax.Array, start_indices: Any, sizes: Any, negative: Any) -> jax.Array:
    def read(operand: jax.Array, *starts: jax.Array, slice_sizes: Any) -> jax.Array:
        return _read(dims, slice_sizes, operand, _clamped(starts, operand.shape, slice_sizes))

    dims = find_sliced_dims(operand, sizes)
    stock = partial(lax.dynamic_slice, slice_sizes=sizes, allow_negative_indices=negative)
    run = partial(call_replacing_primitive, primitives.dynamic_slice_p, read, stock)
    kind = jax.typeof(operand)
    spec = inherit_spec(kind, sizes) if len(sizes) == kind.ndim else jax.P()
    return auto_partition(run, (operand, start_indices), spec)


@partial(jax.jit, static_argnums=3)
def write_slice(
    operand: jax.Array, update: jax.Array, start_indices: Any, negative: Any
) -> jax.Array:
    def write(operand: jax.Array, update: jax.Array, *starts: jax.Array) -> jax.Array:
        return _write(dims, operand, update, *_clamped(starts, operand.shape, update.shape))

    dims = find_sliced_dims(operand, update.shape)
    stock = partial(lax.dynamic_update_slice, allow_negative_indices=negative)
    run = partial(call_replacing_primitive, primitives.dynamic_update_slice_p, write, stock)
    return auto_partition(run, (operand, update, start_indices), jax.typeof(operand).sharding.spec)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _read(dims: Dims, sizes: Sequence[int], operand: jax.Array, starts: Starts) -> jax.Array:
    return read_block(dims, operand, starts, sizes)


@_read.defjvp
def _read_jvp(dims: Dims, sizes: Sequence[int], primals: Any, tangents: Any) -> Any:
    # Fused into a residual, the read could follow a later write, and XLA would copy the array.
    return fusion_barrier(_read(dims, sizes, *primals)), _read(dims, sizes, tangents[0], primals[1])


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _write(dims: Dims, operand: jax.Array, update: jax.Array, *starts: jax.Array) -> jax.Array:
    # XLA would compute the update as it writes, from elements that it has overwritten.
    return write_block(dims, operand, fusion_barrier(update), starts)


@_write.defjvp
def _write_jvp(dims: Dims, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    def backward(starts: Starts, cotangents: Sequence[Any]) -> list[jax.Array]:
        (whole,) = cotangents
        return _exchange(dims, starts, [whole, jnp.zeros_like(whole, shape=shape)])

    def forward(starts: Starts, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        return [_write(dims, *arrays, *starts)]

    shape = primals[1].shape
    return _write(dims, *primals), linear_map(forward, backward, primals[2:], tangents[:2])[0]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _exchange(dims: Dims, starts: Starts, arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Writes a part and returns what it replaces. This is its own transpose."""
    whole, part = arrays
    never, old = fusion_barrier_with_token(read_block(dims, whole, starts, part.shape))
    # Unless the write waits for the read, XLA copies the whole array to keep them apart.
    return [_write(dims, whole, lax.select(never, old, part), *starts), old]


@_exchange.defjvp
def _exchange_jvp(dims: Dims, primals: Any, tangents: Any) -> Any:
    def backward(starts: Starts, cotangents: Sequence[Any]) -> list[jax.Array]:
        given = next(x for x in cotangents if x is not None)
        pairs = zip(cotangents, shapes, strict=True)
        return exchange(
            starts, [jnp.zeros_like(given, shape=s) if x is None else x for x, s in pairs]
        )

    exchange, shapes = partial(_exchange, dims), [x.shape for x in primals[1]]
    return exchange(*primals), linear_map(exchange, backward, primals[0], tangents[1])


def _clamped(starts: Starts, shape: Any, sizes: Any) -> list[jax.Array]:
    """XLA clamps too, but not once it has partitioned the op, nor in a gather's gradient."""
    clamped = []
    for start, length, size in zip(starts, shape, sizes, strict=True):
        wide = start.astype("int32") if start.dtype.itemsize < 4 else start
        clamped.append(jnp.clip(wide, 0, length - size))
    return clamped

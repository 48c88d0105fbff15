"""Dynamic slices and updates that XLA runs in place, in a loop's forward and backward passes.

lax still checks and normalises the arguments: each function traces lax's own, and replaces the
primitive that it binds.
"""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import primitives

from flax_xla_ops._core.jaxprs import call_replacing_primitive
from flax_xla_ops._core.meshes import auto_partition
from flax_xla_ops._core.primitives.linear_map import linear_map
from flax_xla_ops._core.specs import inherit_spec
from flax_xla_ops._core.types import PyTree, Shape
from flax_xla_ops._lowering.portable.fusion import fusion_barrier, fusion_barrier_with_token
from flax_xla_ops._lowering.portable.sharded_slice import (
    Dims,
    Starts,
    find_sliced_dims,
    read_block,
    write_block,
)


@partial(jax.jit, static_argnums=(2, 3))
def read_slice(
    operand: jax.Array,
    start_indices: PyTree,
    sizes: Shape,
    allow_negative_indices: bool | tuple[bool, ...],
) -> jax.Array:
    """Computes ``lax.dynamic_slice``."""
    dims = find_sliced_dims(operand, sizes)

    def read(operand: jax.Array, *starts: jax.Array, slice_sizes: Shape) -> jax.Array:
        return _read(dims, slice_sizes, operand, _clamp_starts(starts, operand.shape, slice_sizes))

    stock = partial(
        lax.dynamic_slice, slice_sizes=sizes, allow_negative_indices=allow_negative_indices
    )
    run = partial(call_replacing_primitive, primitives.dynamic_slice_p, read, stock)
    aval = jax.typeof(operand)
    spec = inherit_spec(aval, sizes) if len(sizes) == aval.ndim else jax.P()  # else lax raises
    return auto_partition(run, (operand, start_indices), spec)


@partial(jax.jit, static_argnums=3)
def write_slice(
    operand: jax.Array,
    update: jax.Array,
    start_indices: PyTree,
    allow_negative_indices: bool | tuple[bool, ...],
) -> jax.Array:
    """Computes ``lax.dynamic_update_slice``."""
    dims = find_sliced_dims(operand, update.shape)

    def write(operand: jax.Array, update: jax.Array, *starts: jax.Array) -> jax.Array:
        return _write(dims, operand, update, *_clamp_starts(starts, operand.shape, update.shape))

    stock = partial(lax.dynamic_update_slice, allow_negative_indices=allow_negative_indices)
    run = partial(call_replacing_primitive, primitives.dynamic_update_slice_p, write, stock)
    return auto_partition(run, (operand, update, start_indices), jax.typeof(operand).sharding.spec)


def _clamp_starts(starts: Starts, shape: Shape, sizes: Shape) -> list[jax.Array]:
    """Moves ``starts`` so that a slice of ``sizes`` is in bounds.

    XLA clamps too, but not once it has partitioned the op, nor in a gather's gradient.
    """
    return [
        jnp.clip(start.astype("int32") if start.dtype.itemsize < 4 else start, 0, length - size)
        for start, length, size in zip(starts, shape, sizes, strict=True)
    ]


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _read(dims: Dims, sizes: Shape, operand: jax.Array, starts: Starts) -> jax.Array:
    return read_block(dims, operand, starts, sizes)


@_read.defjvp
def _read_jvp(
    dims: Dims, sizes: Shape, primals: tuple[jax.Array, Starts], tangents: tuple[jax.Array, Starts]
) -> tuple[jax.Array, jax.Array]:
    operand, starts = primals
    # Fused into a residual, the read could follow a later write, and XLA would copy the array.
    result = fusion_barrier(_read(dims, sizes, operand, starts))
    return result, _read(dims, sizes, tangents[0], starts)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _write(dims: Dims, operand: jax.Array, update: jax.Array, *starts: jax.Array) -> jax.Array:
    # XLA would compute the update as it writes, from elements that it has overwritten.
    return write_block(dims, operand, fusion_barrier(update), starts)


@_write.defjvp
def _write_jvp(
    dims: Dims, primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    update_shape, starts = primals[1].shape, primals[2:]

    def forward(starts: Starts, tangents: Sequence[jax.Array]) -> list[jax.Array]:
        return [_write(dims, *tangents, *starts)]

    def backward(starts: Starts, cotangents: Sequence[jax.Array]) -> list[jax.Array]:
        (cotangent,) = cotangents
        return _swap_block(dims, starts, [cotangent, jnp.zeros_like(cotangent, shape=update_shape)])

    return _write(dims, *primals), linear_map(forward, backward, starts, tangents[:2])[0]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _swap_block(dims: Dims, starts: Starts, arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Maps ``[operand, update]`` to the updated operand and the block that it overwrote.

    This map is its own transpose.
    """
    operand, update = arrays
    never, old = fusion_barrier_with_token(read_block(dims, operand, starts, update.shape))
    # Unless the write waits for the read, XLA copies the full array to keep them apart.
    return [_write(dims, operand, lax.select(never, old, update), *starts), old]


@_swap_block.defjvp
def _swap_block_jvp(
    dims: Dims, primals: Sequence[Sequence[jax.Array]], tangents: Sequence[Sequence[jax.Array]]
) -> tuple[list[jax.Array], list[jax.Array]]:
    starts, arrays = primals
    swap, shapes = partial(_swap_block, dims), [x.shape for x in arrays]

    def backward(starts: Starts, cotangents: Sequence[jax.Array | None]) -> list[jax.Array]:
        used = next(x for x in cotangents if x is not None)
        pairs = zip(cotangents, shapes, strict=True)
        return swap(starts, [jnp.zeros_like(used, shape=s) if x is None else x for x, s in pairs])

    return swap(starts, arrays), linear_map(swap, backward, starts, tangents[1])

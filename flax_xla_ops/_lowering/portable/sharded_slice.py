"""Reads and writes a block of a possibly sharded array, at starts that are already in bounds.

To slice along a sharded dimension, XLA all-gathers the full array. It does partition a gather or
scatter that names each row, so on several devices that is what these become. A *row* is what
remains after indexing every sliced dimension. The number of devices is certain only when the
program is lowered, so a primitive defers the choice until then.
"""

import math
from collections.abc import Iterable, Sequence
from functools import partial, reduce
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from flax_xla_ops._core import compat
from flax_xla_ops._core.meshes import constrain_unsharded, resolve_mesh
from flax_xla_ops._core.primitives.linear_map import linear_map
from flax_xla_ops._core.primitives.rules import (
    Tangent,
    bind_matching_vma,
    make_primitive,
)
from flax_xla_ops._core.shapes import is_static
from flax_xla_ops._core.types import Aval, Shape
from flax_xla_ops._lowering.dispatch import register_lowering
from flax_xla_ops._lowering.partitioning import UNPARTITIONED, AutoPartitioning, Implementation

Dims: TypeAlias = tuple[int, ...]
"""The sliced dimensions, from ``find_sliced_dims``."""

Starts: TypeAlias = Sequence[jax.Array]
"""A block's first index along every dimension."""

_SORTED_AND_UNIQUE: dict[str, Any] = {"unique_indices": True, "indices_are_sorted": True}
# Scattering one run of contiguous elements costs about as much as a plain pass over this many.
_SCATTER_COST = 16


def find_sliced_dims(x: jax.Array, sizes: Sequence[int]) -> Dims:
    """Returns the dimensions where ``sizes`` differs from ``x``, unless none can be sharded."""
    aval, mesh = jax.typeof(x), resolve_mesh(x)
    dims = tuple(d for d, (a, b) in enumerate(zip(aval.shape, sizes, strict=False)) if a != b)
    may_be_sharded = mesh.empty or mesh.auto_axes or any(aval.sharding.spec[d] for d in dims)
    return dims if 0 not in sizes and may_be_sharded else ()


def read_block(dims: Dims, x: jax.Array, starts: Starts, sizes: Sequence[int]) -> jax.Array:
    """Computes ``lax.dynamic_slice`` without all-gathering ``x``."""

    def read(x: jax.Array, *starts: jax.Array, partitioning: AutoPartitioning) -> jax.Array:
        if partitioning == UNPARTITIONED or not dims:
            return lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False)
        return _read_rows(dims, tuple(sizes), x, starts)

    return _defer_to_lowering(read, [x], starts, sizes)


def write_block(dims: Dims, x: jax.Array, block: jax.Array, starts: Starts) -> jax.Array:
    """Computes ``lax.dynamic_update_slice`` without all-gathering ``x``."""

    def write(
        x: jax.Array, block: jax.Array, *starts: jax.Array, partitioning: AutoPartitioning
    ) -> jax.Array:
        if partitioning == UNPARTITIONED or not dims:
            return lax.dynamic_update_slice(x, block, starts, allow_negative_indices=False)
        return _write_rows(dims, x, block, starts)

    return _defer_to_lowering(write, [x, block], starts, x.shape)


# On several devices: gathers and scatters of rows.


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _read_rows(dims: Dims, sizes: Shape, x: jax.Array, starts: Starts) -> jax.Array:
    # Each device adds zeros to the rows of the others, which would change -0 and subnormal
    # floats, so floats are gathered as bits.
    is_float = jnp.issubdtype(x.dtype, jnp.floating) and jnp.finfo(x.dtype).bits >= 8
    bits = lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}") if is_float else x
    rows = _gather_rows(dims, bits, _row_indices(dims, sizes, starts), **_SORTED_AND_UNIQUE)
    rows = _constrain_unsharded(dims, rows)
    return lax.bitcast_convert_type(rows, x.dtype) if is_float else rows


@_read_rows.defjvp
def _read_rows_jvp(
    dims: Dims, sizes: Shape, primals: tuple[jax.Array, Starts], tangents: tuple[jax.Array, Starts]
) -> tuple[jax.Array, jax.Array]:
    shape, starts = primals[0].shape, primals[1]

    def read(starts: Starts, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        indices = _row_indices(dims, sizes, starts)
        return [_gather_rows(dims, arrays[0], indices, **_SORTED_AND_UNIQUE)]

    def write(starts: Starts, blocks: Sequence[jax.Array]) -> list[jax.Array]:
        return [_write_rows(dims, jnp.zeros(shape, blocks[0].dtype), blocks[0], starts)]

    def replicate(_: Starts, blocks: Sequence[jax.Array]) -> list[jax.Array]:
        return [_replicate_rows(dims, blocks[0])]

    if _is_dense(dims, shape, sizes):
        (rows,) = linear_map(read, write, starts, tangents[:1])
    else:  # given a sharded cotangent, XLA would fill a full array on each device and sum them
        (rows,) = linear_map(replicate, replicate, [], read(starts, tangents[:1]))
    return _read_rows(dims, sizes, *primals), rows


def _write_rows(dims: Dims, x: jax.Array, block: jax.Array, starts: Starts) -> jax.Array:
    block = _replicate_rows(dims, block)
    if not _is_dense(dims, x.shape, block.shape):
        numbers = lax.ScatterDimensionNumbers(_other_dims(dims, x), dims, dims)
        indices = _row_indices(dims, block.shape, starts)
        return lax.scatter(
            x, indices, block, numbers, mode="promise_in_bounds", **_SORTED_AND_UNIQUE
        )
    # Each row of x reads the nearest row of the block, and keeps it if it lies inside the block.
    offsets = _row_offsets(dims, x.shape, starts)
    nearest = [jnp.clip(i, 0, block.shape[d] - 1) for d, i in zip(dims, offsets, strict=True)]
    inside = reduce(lax.bitwise_and, map(lax.eq, offsets, nearest))
    candidates = _gather_rows(dims, block, jnp.stack(nearest, -1))
    return lax.select(lax.broadcast_in_dim(inside, x.shape, dims), candidates, x)


def _is_dense(dims: Dims, shape: Shape, sizes: Shape) -> bool:
    """Returns whether one pass over the full array beats scattering a block of ``sizes``."""
    run_length = math.prod(shape[dims[-1] + 1 :])
    all_rows, block_rows = (math.prod(lengths[d] for d in dims) for lengths in (shape, sizes))
    if not is_static(run_length, all_rows, block_rows):
        return False
    return all_rows * run_length < block_rows * _SCATTER_COST


def _replicate_rows(dims: Dims, block: jax.Array) -> jax.Array:
    """Gives all of a block's rows to every device, since any device may hold their destination."""
    return _read_rows(dims, block.shape, block, [jnp.int32(0)] * block.ndim)


def _gather_rows(dims: Dims, x: jax.Array, indices: jax.Array, **hints: Any) -> jax.Array:
    row_shape = [1 if d in dims else size for d, size in enumerate(x.shape)]
    numbers = lax.GatherDimensionNumbers(_other_dims(dims, x), dims, dims)
    return lax.gather(x, indices, numbers, row_shape, mode="promise_in_bounds", **hints)


def _row_indices(dims: Dims, sizes: Shape, starts: Starts) -> jax.Array:
    """Returns where each row of the block lies in the array, as ``[*sizes[dims], len(dims)]``."""
    columns = [iota + starts[d].astype(int) for d, iota in _make_iotas(dims, sizes).items()]
    return _constrain_unsharded(range(len(dims) + 1), jnp.stack(columns, -1))


def _row_offsets(dims: Dims, shape: Shape, starts: Starts) -> list[jax.Array]:
    """Returns where each row of the array lies relative to the block, along each of ``dims``."""
    return [iota - starts[d].astype(int) for d, iota in _make_iotas(dims, shape).items()]


def _make_iotas(dims: Dims, sizes: Shape) -> dict[int, jax.Array]:
    """Maps each of ``dims`` to the index of every row along it."""
    shape = [sizes[d] for d in dims]
    return {d: lax.broadcasted_iota(jnp.result_type(int), shape, i) for i, d in enumerate(dims)}


def _other_dims(dims: Dims, x: jax.Array) -> Dims:
    return tuple(d for d in range(x.ndim) if d not in dims)


def _constrain_unsharded(dims: Iterable[int], x: jax.Array) -> jax.Array:
    return reduce(constrain_unsharded, dims, x)


# The primitive that defers tracing. Its rules wrap the deferred function in jax.vjp or jax.vmap.


def _defer_to_lowering(
    fn: Implementation, arrays: Sequence[jax.Array], starts: Starts, shape: Sequence[int]
) -> jax.Array:
    """Returns ``fn(*arrays, *starts, partitioning)``, but traces it only when it is lowered.

    ``fn`` must be linear in ``arrays``. Its result has ``shape``, and the first array's spec.
    """
    spec = jax.typeof(arrays[0]).sharding.spec
    return bind_matching_vma(
        _block_p, *arrays, *starts, fn=fn, num_arrays=len(arrays), shape=tuple(shape), spec=spec
    )


def _abstract_eval(*avals: Aval, num_arrays: int, shape: Shape, spec: jax.P, **_: Any) -> Aval:
    mesh = next((a.sharding.mesh for a in avals if not a.sharding.mesh.empty), resolve_mesh())
    weak_type = all(aval.weak_type for aval in avals[:num_arrays])
    return avals[0].update(shape=shape, sharding=jax.NamedSharding(mesh, spec), weak_type=weak_type)


def _lower(
    *operands: jax.Array, fn: Implementation, partitioning: AutoPartitioning, **_: Any
) -> jax.Array:
    return fn(*operands, partitioning=partitioning)


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Tangent], **params: Any
) -> tuple[jax.Array, jax.Array]:
    num_arrays = params["num_arrays"]
    operands = [*map(compat.instantiate_zeros, tangents[:num_arrays]), *primals[num_arrays:]]
    return _block_p.bind(*primals, **params), bind_matching_vma(_block_p, *operands, **params)


def _transpose(
    cotangent: Tangent, *operands: Any, fn: Implementation, num_arrays: int, **_: Any
) -> list[jax.Array | None]:
    if isinstance(cotangent, compat.Zero):
        return [None] * len(operands)
    avals = [x.aval if compat.is_undefined_primal(x) else jax.typeof(x) for x in operands]

    def pull_back(
        index: int, cotangent: jax.Array, *starts: jax.Array, partitioning: AutoPartitioning
    ) -> jax.Array:
        zeros = [jnp.zeros(aval.shape, aval.dtype) for aval in avals[:num_arrays]]
        _, vjp = jax.vjp(lambda *arrays: fn(*arrays, *starts, partitioning=partitioning), *zeros)
        return vjp(cotangent)[index]

    def transpose_wrt(index: int) -> jax.Array:
        return bind_matching_vma(
            _block_p,
            cotangent,
            *operands[num_arrays:],
            fn=partial(pull_back, index),
            num_arrays=1,
            shape=avals[index].shape,
            spec=avals[index].sharding.spec,
        )

    return [
        transpose_wrt(i) if compat.is_undefined_primal(x) else None for i, x in enumerate(operands)
    ]


def _batch(
    axis: compat.BatchAxis, operands: Sequence[jax.Array], dims: Sequence[int | None], **params: Any
) -> tuple[jax.Array, int | None]:
    if all(dim is None for dim in dims):
        return _block_p.bind(*operands, **params), None

    def batched_fn(*operands: jax.Array, partitioning: AutoPartitioning) -> jax.Array:
        return jax.vmap(partial(params["fn"], partitioning=partitioning), tuple(dims))(*operands)

    batched_params = params | {
        "fn": batched_fn,
        "shape": (axis.size, *params["shape"]),
        "spec": jax.P(axis.explicit_mesh_axis, *params["spec"]),
    }
    return bind_matching_vma(_block_p, *operands, **batched_params), 0


_block_p = make_primitive("block", _abstract_eval)
register_lowering(_block_p, _lower)
compat.primitive_jvps[_block_p] = _jvp
compat.primitive_transposes[_block_p] = _transpose
compat.fancy_primitive_batchers[_block_p] = _batch

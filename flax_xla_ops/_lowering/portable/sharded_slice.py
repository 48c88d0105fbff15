"""Reads and writes a block of an array, at starts that keep it inside.

XLA gathers an array whole to slice it along a split dimension. A gather or scatter that
names each row is partitioned instead, so on several devices that is what these become.
Only when the program is lowered is it certain how many devices there are.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching

from flax_xla_ops._core.meshes import constrain_unsharded, resolve_mesh
from flax_xla_ops._core.primitives.linear_map import linear_map
from flax_xla_ops._core.primitives.rules import bind_matching_vma, make_primitive
from flax_xla_ops._core.pytrees import replace_where
from flax_xla_ops._core.shapes import is_static
from flax_xla_ops._lowering.dispatch import register_lowering
from flax_xla_ops._lowering.partitioning import UNPARTITIONED, AutoPartitioning, Implementation

Dims = tuple[int, ...]
Starts = Sequence[jax.Array]

_IN_ORDER: dict[str, Any] = {"unique_indices": True, "indices_are_sorted": True}
# Scattering runs shorter than this costs about as many times what a plain pass does.
_SHORT_RUN = 16


def find_sliced_dims(x: jax.Array, sizes: Sequence[int]) -> Dims:
    """The dimensions that a block cuts, or none if no mesh axis can split any of them."""
    kind, mesh = jax.typeof(x), resolve_mesh(x)
    dims = tuple(d for d, (a, b) in enumerate(zip(kind.shape, sizes, strict=False)) if a != b)
    unseen = mesh.empty or mesh.auto_axes
    return dims if 0 not in sizes and (unseen or any(kind.sharding.spec[d] for d in dims)) else ()


def read_block(dims: Dims, x: jax.Array, starts: Starts, sizes: Sequence[int]) -> jax.Array:
    """``lax.dynamic_slice``. ``dims`` is from ``find_sliced_dims``."""

    def code(x: jax.Array, *starts: jax.Array, partitioning: AutoPartitioning) -> jax.Array:
        if partitioning == UNPARTITIONED or not dims:
            return lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False)
        return _read_rows(dims, tuple(sizes), x, starts)

    return _linear(code, [x], starts, sizes)


def write_block(dims: Dims, x: jax.Array, block: jax.Array, starts: Starts) -> jax.Array:
    """``lax.dynamic_update_slice``. ``dims`` is from ``find_sliced_dims``."""

    def code(
        x: jax.Array, block: jax.Array, *starts: jax.Array, partitioning: AutoPartitioning
    ) -> jax.Array:
        if partitioning == UNPARTITIONED or not dims:
            return lax.dynamic_update_slice(x, block, starts, allow_negative_indices=False)
        return _write_rows(dims, x, block, starts)

    return _linear(code, [x, block], starts, x.shape)


def _gather(dims: Dims, x: jax.Array, positions: jax.Array, **hints: Any) -> jax.Array:
    window = [1 if d in dims else size for d, size in enumerate(x.shape)]
    numbers = lax.GatherDimensionNumbers(_other_dims(dims, x), dims, dims)
    return lax.gather(x, positions, numbers, window, mode="promise_in_bounds", **hints)


def _write_rows(dims: Dims, x: jax.Array, block: jax.Array, starts: Starts) -> jax.Array:
    block = _shared(dims, block)
    if not _is_dense(dims, x.shape, block.shape):
        numbers = lax.ScatterDimensionNumbers(_other_dims(dims, x), dims, dims)
        positions = _positions(dims, block.shape, starts)
        return lax.scatter(x, positions, block, numbers, mode="promise_in_bounds", **_IN_ORDER)
    places = [place - starts[d].astype(int) for d, place in _grid(dims, x.shape)]
    nearest = [jnp.clip(at, 0, block.shape[d] - 1) for d, at in zip(dims, places, strict=True)]
    inside = reduce(lax.bitwise_and, map(lax.eq, places, nearest))
    spread = _gather(dims, block, jnp.stack(nearest, -1))
    return lax.select(lax.broadcast_in_dim(inside, x.shape, dims), spread, x)


def _is_dense(dims: Dims, shape: Sequence[int], sizes: Sequence[int]) -> bool:
    """Whether one pass over the whole array is faster than scattering a block of ``sizes``."""
    run = math.prod(shape[dims[-1] + 1 :])
    whole, part = (math.prod(lengths[d] for d in dims) for lengths in (shape, sizes))
    return is_static(run, whole, part) and whole * run < part * _SHORT_RUN


def _other_dims(dims: Dims, x: jax.Array) -> Dims:
    return tuple(d for d in range(x.ndim) if d not in dims)


def _grid(dims: Dims, sizes: Sequence[int]) -> list[tuple[int, jax.Array]]:
    """Each of ``dims``, with every row's index along it."""
    shape = [sizes[d] for d in dims]
    return [(d, lax.broadcasted_iota(jnp.result_type(int), shape, i)) for i, d in enumerate(dims)]


def _positions(dims: Dims, sizes: Sequence[int], starts: Starts) -> jax.Array:
    """``[*sizes[dims], len(dims)]``: where each row of the block lies in the array."""
    columns = [place + starts[d].astype(int) for d, place in _grid(dims, sizes)]
    return _unsplit(range(len(dims) + 1), jnp.stack(columns, -1))


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _read_rows(dims: Dims, sizes: Sequence[int], x: jax.Array, starts: Starts) -> jax.Array:
    # Devices add zeros to the rows of others, which would change -0 and subnormal floats.
    floats = jnp.issubdtype(x.dtype, jnp.floating) and jnp.finfo(x.dtype).bits >= 8
    bits = lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}") if floats else x
    rows = _unsplit(dims, _gather(dims, bits, _positions(dims, sizes, starts), **_IN_ORDER))
    return lax.bitcast_convert_type(rows, x.dtype) if floats else rows


@_read_rows.defjvp
def _read_rows_jvp(dims: Dims, sizes: Sequence[int], primals: Any, tangents: Any) -> Any:
    def read(starts: Starts, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        return [_gather(dims, arrays[0], _positions(dims, sizes, starts), **_IN_ORDER)]

    def write(starts: Starts, blocks: Sequence[jax.Array]) -> list[jax.Array]:
        return [_write_rows(dims, jnp.zeros(shape, blocks[0].dtype), blocks[0], starts)]

    def share(_: Starts, blocks: Sequence[jax.Array]) -> list[jax.Array]:
        return [_shared(dims, blocks[0])]

    shape, starts = primals[0].shape, primals[1]
    if _is_dense(dims, shape, sizes):
        (rows,) = linear_map(read, write, starts, tangents[:1])
    else:  # from a split cotangent, XLA would fill an array on each device and sum them whole
        (rows,) = linear_map(share, share, [], read(starts, tangents))
    return _read_rows(dims, sizes, *primals), rows


def _shared(dims: Dims, block: jax.Array) -> jax.Array:
    """Gives all of a block's rows to every device, since any of them may own their places."""
    return _read_rows(dims, block.shape, block, [jnp.int32(0)] * block.ndim)


def _unsplit(dims: Sequence[int], x: jax.Array) -> jax.Array:
    return reduce(constrain_unsharded, dims, x)


def _linear(
    code: Implementation, arrays: Sequence[jax.Array], starts: Starts, shape: Sequence[int]
) -> jax.Array:
    """``code(*arrays, *starts, split)``, which is linear in ``arrays``, traced when lowered."""
    result: dict[str, Any] = {"shape": tuple(shape), "spec": jax.typeof(arrays[0]).sharding.spec}
    return bind_matching_vma(_block_p, *arrays, *starts, code=code, arrays=len(arrays), **result)


def _result_type(*types: Any, arrays: int, shape: Dims, spec: jax.P, **_: Any) -> Any:
    mesh = next((t.sharding.mesh for t in types if not t.sharding.mesh.empty), resolve_mesh())
    weak = all(t.weak_type for t in types[:arrays])
    return types[0].update(shape=shape, sharding=jax.NamedSharding(mesh, spec), weak_type=weak)


def _run(
    *operands: jax.Array, code: Implementation, partitioning: AutoPartitioning, **_: Any
) -> jax.Array:
    return code(*operands, partitioning=partitioning)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    count = params["arrays"]
    moved = [*map(ad.instantiate_zeros, tangents[:count]), *primals[count:]]
    return _block_p.bind(*primals, **params), bind_matching_vma(_block_p, *moved, **params)


def _transpose(cotangent: Any, *operands: Any, code: Implementation, arrays: int, **_: Any) -> Any:
    linear = [ad.is_undefined_primal(x) for x in operands]
    if isinstance(cotangent, ad.Zero):
        return [None] * len(operands)
    types = [x.aval if flag else jax.typeof(x) for x, flag in zip(operands, linear, strict=True)]

    def pull_back(
        index: int, cotangent: jax.Array, *starts: jax.Array, partitioning: AutoPartitioning
    ) -> jax.Array:
        zeros = [jnp.zeros(t.shape, t.dtype) for t in types[:arrays]]
        _, transposed = jax.vjp(
            lambda *arrays: code(*arrays, *starts, partitioning=partitioning), *zeros
        )
        return transposed(cotangent)[index]

    def by(index: int) -> jax.Array:
        result = {"shape": types[index].shape, "spec": types[index].sharding.spec}
        rest = operands[arrays:]
        return bind_matching_vma(
            _block_p, cotangent, *rest, code=partial(pull_back, index), arrays=1, **result
        )

    return replace_where(
        [None] * len(operands), linear, map(by, list(compress(range(len(operands)), linear)))
    )


def _batch(
    axis: Any, operands: Sequence[Any], dims: Sequence[Any], **params: Any
) -> tuple[jax.Array, int | None]:
    if all(dim is None for dim in dims):
        return _block_p.bind(*operands, **params), None

    def mapped(*operands: jax.Array, partitioning: AutoPartitioning) -> jax.Array:
        return jax.vmap(partial(params["code"], partitioning=partitioning), tuple(dims))(*operands)

    result = {
        "shape": (axis.size, *params["shape"]),
        "spec": jax.P(axis.explicit_mesh_axis, *params["spec"]),
    }
    return bind_matching_vma(_block_p, *operands, code=mapped, arrays=params["arrays"], **result), 0


_block_p = make_primitive("block", _result_type)
register_lowering(_block_p, _run)
ad.primitive_jvps[_block_p] = _jvp
ad.primitive_transposes[_block_p] = _transpose
batching.fancy_primitive_batchers[_block_p] = _batch

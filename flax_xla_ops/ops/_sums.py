"""Sums and broadcasts over the same dimensions, as primitives that are each other's transpose.

Each takes several arrays at once. A kernel then makes all the sums in one pass, together with the
elementwise work that they are sums of, so that a masked cotangent or a product is never stored.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import jet
from jax.extend.core import Primitive
from jax.sharding import AbstractMesh

from flax_xla_ops._core import compat
from flax_xla_ops._core.dtypes import upcast
from flax_xla_ops._core.manual_axes import match_vma, varying_axes
from flax_xla_ops._core.primitives.rules import Tangent, make_primitive, move_batch_first
from flax_xla_ops._core.pytrees import replace_where
from flax_xla_ops._core.types import Aval
from flax_xla_ops._lowering.dispatch import register_lowering
from flax_xla_ops._lowering.kernels.sums import sum_with_kernel
from flax_xla_ops._lowering.partitioning import ParallelDim


def sum_each(arrays: Sequence[jax.Array], dims: Sequence[int]) -> list[jax.Array]:
    """Returns ``x.sum(dims, keepdims=True)`` for each of some arrays of one type."""
    return _sums_p.bind(*match_vma(arrays), extent=_Extent.of(arrays[0], dims))


def broadcast_each(
    arrays: Sequence[jax.Array], like: jax.Array, dims: Sequence[int]
) -> list[jax.Array]:
    """Repeats arrays of one type along ``dims``, where they have size 1, to match ``like``."""
    # Casting first makes the backward pass send the sums between devices, not their terms.
    arrays = match_vma(arrays, varying_axes(like))
    return _broadcasts_p.bind(*arrays, extent=_Extent.of(like, dims))


def add_bias(y: jax.Array, bias: jax.Array | None) -> jax.Array:
    """Adds ``bias`` to the last dimensions of ``y``, summing its gradient in float32 or better."""
    if bias is None:
        return y
    leading, expanded = range(y.ndim - bias.ndim), lax.broadcast_to_rank(upcast(bias), y.ndim)
    (repeated,) = broadcast_each([expanded], y, leading)
    return (upcast(y) + repeated).astype(jnp.result_type(y, bias))


class _Extent(NamedTuple):
    """The dimensions that are summed or broadcast, with their full sizes and Explicit sharding.

    They count from the end, so ``vmap`` can put its own in front.
    """

    dims: tuple[int, ...]
    sizes: tuple[int, ...]
    entries: tuple[Any, ...]
    mesh: AbstractMesh | None

    @classmethod
    def of(cls, x: jax.Array, dims: Sequence[int]) -> "_Extent":
        sharding = jax.typeof(x).sharding
        entries = tuple(sharding.spec[dim] for dim in dims)
        sizes, mesh = tuple(x.shape[dim] for dim in dims), sharding.mesh if any(entries) else None
        return cls(tuple(dim - x.ndim for dim in dims), sizes, entries, mesh)

    def apply_to(self, x: Aval) -> Aval:
        shape, spec = list(x.shape), list(x.sharding.spec)
        for dim, size, entry in zip(self.dims, self.sizes, self.entries, strict=True):
            shape[dim], spec[dim] = size, entry
        sharding = jax.NamedSharding(self.mesh or x.sharding.mesh, jax.P(*spec))
        return x.update(shape=tuple(shape), sharding=sharding, weak_type=False)


def _sums_avals(*arrays: Aval, extent: _Extent) -> list[Aval]:
    count = len(extent.dims)
    return list(map(_Extent(extent.dims, (1,) * count, (None,) * count, None).apply_to, arrays))


def _broadcasts_avals(*arrays: Aval, extent: _Extent) -> list[Aval]:
    return list(map(extent.apply_to, arrays))


def _sum_with_lax(*arrays: jax.Array, extent: _Extent, **_: Any) -> list[jax.Array]:
    return [x.sum(extent.dims, x.dtype, keepdims=True) for x in arrays]


def _sum_with_kernel(*arrays: jax.Array, extent: _Extent, **target: Any) -> list[jax.Array] | None:
    dims = tuple(sorted(dim + arrays[0].ndim for dim in extent.dims))
    return sum_with_kernel(*arrays, dims=dims, **target)


def _broadcast_with_lax(*arrays: jax.Array, extent: _Extent) -> list[jax.Array]:
    def broadcast(x: jax.Array) -> jax.Array:
        aval = extent.apply_to(jax.typeof(x))
        return lax.broadcast_in_dim(
            x, aval.shape, range(x.ndim), out_sharding=aval.sharding if extent.mesh else None
        )

    return list(map(broadcast, arrays))


def _parallel_dims(*arrays: Aval, extent: _Extent) -> Iterator[ParallelDim]:
    ndim = arrays[0].ndim
    for dim in range(ndim):
        yield *(dim,) * len(arrays), None if dim - ndim in extent.dims else dim


def _jvp(
    primitive: Primitive, primals: Sequence[jax.Array], tangents: Sequence[Tangent], **params: Any
) -> tuple[list[jax.Array], list[Tangent]]:
    results = primitive.bind(*primals, **params)
    zeros = [compat.Zero(jax.typeof(y).to_tangent_aval()) for y in results]
    return results, _bind_nonzero(primitive, tangents, zeros, **params)


def _transpose(
    transpose: Primitive, cotangents: Sequence[Tangent], *operands: Any, **params: Any
) -> list[jax.Array | None]:
    wanted = [
        g if compat.is_undefined_primal(x) else None
        for x, g in zip(operands, cotangents, strict=True)
    ]
    return _bind_nonzero(transpose, wanted, [None] * len(wanted), **params)


def _bind_nonzero(
    primitive: Primitive, arrays: Sequence[Any], otherwise: Sequence[Any], **params: Any
) -> list[Any]:
    is_given = [x is not None and not isinstance(x, compat.Zero) for x in arrays]
    given = list(compress(arrays, is_given))
    return replace_where(otherwise, is_given, primitive.bind(*given, **params) if given else [])


def _batch(
    primitive: Primitive,
    axis: compat.BatchAxis,
    operands: Sequence[jax.Array],
    dims: Sequence[int | None],
    **params: Any,
) -> tuple[list[jax.Array], list[int | None]]:
    results, out_dims = list(operands), [None if dim is None else 0 for dim in dims]
    # An array that vmap does not map must stay so: it may be a statistic that all examples share.
    for is_mapped in False, True:
        chosen = [(dim is not None) == is_mapped for dim in dims]
        pairs = compress(zip(operands, dims, strict=True), chosen)
        if arrays := [move_batch_first(x, dim, axis) if is_mapped else x for x, dim in pairs]:
            results = replace_where(results, chosen, primitive.bind(*arrays, **params))
    return results, out_dims


_sums_p = make_primitive("sums", _sums_avals)
_broadcasts_p = make_primitive("broadcasts", _broadcasts_avals)
for _primitive, _other in (_sums_p, _broadcasts_p), (_broadcasts_p, _sums_p):
    _primitive.multiple_results = True
    compat.primitive_jvps[_primitive] = partial(_jvp, _primitive)
    compat.primitive_transposes[_primitive] = partial(_transpose, _other)
    compat.fancy_primitive_batchers[_primitive] = partial(_batch, _primitive)
    jet.deflinear(_primitive)
register_lowering(_sums_p, _sum_with_lax, _parallel_dims, kernel=_sum_with_kernel)
compat.register_lowering(_broadcasts_p, compat.lower_fun(_broadcast_with_lax))

"""Convolutions with few outputs in a group, as sums of one input times a vector of weights.

A group's outputs are the vector lanes. That reaches half of the machine's peak with no copy
but the padding, where a matmul this narrow needs the groups apart. For one device only.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from flax_xla_ops._core.shapes import ceil_div, largest_divisor
from flax_xla_ops._core.windows import WindowDims
from flax_xla_ops._lowering.conv.problem import Method, Problem
from flax_xla_ops._lowering.portable.fusion import materialize, recompute_after
from flax_xla_ops._lowering.portable.unrolling import sum_by_block
from flax_xla_ops._lowering.portable.windows.halo_tiling import HaloTiling, pad_or_crop
from flax_xla_ops._lowering.portable.windows.phases import Phases, interleave_phases, map_phases
from flax_xla_ops._lowering.portable.windows.taps import offset_slices, strided_slice

_VECTOR_LANES = 8


def _compute_output(x: jax.Array, w: jax.Array, problem: Problem) -> jax.Array:
    tiling = HaloTiling.plan(problem.window_dims)
    x = _split_groups(materialize(tiling.tile_input(x)), problem)

    def apply(subkernel: jax.Array, window_dims: WindowDims, phases: Phases) -> jax.Array:
        rank = len(window_dims)
        weights = materialize(_pad_to_vectors(jnp.moveaxis(subkernel, -2, rank), problem))

        def term(*offsets: Any) -> jax.Array:
            slices = [*offset_slices(offsets[:-1], window_dims), (offsets[-1], 1, 1)]
            value = strided_slice(x, [*range(1, 1 + rank), x.ndim - 1], slices)
            value = lax.expand_dims(value, range(1 + rank, 1 + rank + len(phases)))
            return value * strided_slice(weights, range(rank + 1), [(i, 1, 1) for i in offsets])

        sizes = weights.shape[: rank + 1]
        y = sum_by_block(
            term, sizes, _choose_dividing_block(sizes, _count_terms_per_pass(problem)), x
        )
        return interleave_phases(_unpad_from_vectors(y, problem), phases)

    return tiling.untile_output(
        map_phases(apply, w, tiling.window_dims, problem.pixel_type(x.shape[:1]))
    )


def _compute_kernel_gradient(x: jax.Array, g: jax.Array, problem: Problem) -> jax.Array:
    block = _choose_covering_block(
        [window_dim.out for window_dim in problem.window_dims], _count_terms_per_pass(problem)
    )
    pairs = zip(problem.window_dims, block, strict=True)
    tiling = HaloTiling.plan(
        tuple(replace(a, out=ceil_div(a.out, size) * size) for a, size in pairs)
    )
    (x, g), dims = recompute_after(x, g), range(1, 1 + len(block))
    for dim, window_dim in zip(dims, tiling.window_dims, strict=True):
        g = pad_or_crop(g, dim, range(window_dim.out))
    x = _split_groups(materialize(tiling.tile_input(x)), problem)[..., None]
    g = materialize(_pad_to_vectors(g, problem))[..., None, :]
    swapped_dims = tuple(window_dim.swap_outputs_and_taps() for window_dim in tiling.window_dims)

    def term(*offsets: Any) -> jax.Array:
        window = strided_slice(x, dims, offset_slices(offsets, swapped_dims))
        return window * strided_slice(g, dims, [(i, 1, 1) for i in offsets])

    gradient = sum_by_block(term, g.shape[1 : dims.stop], block, g).sum(0, problem.dtype)
    return _unpad_from_vectors(gradient.swapaxes(-3, -2), problem)


def _count_terms_per_pass(problem: Problem) -> int:
    """Returns the most terms to sum in one pass.

    LLVM unrolls a short sum over one vector instead of vectorising it. Over several vectors,
    it keeps each term's input in a register.
    """
    return 36 if problem.outputs <= _VECTOR_LANES else 20


def _choose_dividing_block(sizes: Sequence[int], limit: int) -> list[int]:
    """Groups neighbouring taps, each with many inputs, so that a pass reads few memory streams."""
    block: list[int] = []
    for size in reversed(sizes):
        block.insert(0, largest_divisor(size, limit // math.prod(block)))
    return block


def _choose_covering_block(sizes: Sequence[int], limit: int) -> list[int]:
    """Groups neighbouring outputs. The last blocks may reach a little past the edge."""
    block: list[int] = []
    for size in reversed(sizes):
        block.insert(0, ceil_div(size, ceil_div(size, limit // math.prod(block))))
    return block


def _split_groups(x: jax.Array, problem: Problem) -> jax.Array:
    width = x.shape[-1] // problem.groups
    return x.astype(problem.dtype).reshape(*x.shape[:-1], problem.groups, width)


def _pad_to_vectors(x: jax.Array, problem: Problem) -> jax.Array:
    """Returns ``[..., groups, outputs]``, with the outputs padded to full vectors."""
    x = _split_groups(x, problem)
    return jnp.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, -problem.outputs % _VECTOR_LANES)])


def _unpad_from_vectors(y: jax.Array, problem: Problem) -> jax.Array:
    return lax.collapse(y[..., : problem.outputs], y.ndim - 2)


BROADCAST_PRODUCTS = Method("broadcast products", _compute_output, _compute_kernel_gradient)

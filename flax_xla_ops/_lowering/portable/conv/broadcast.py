"""Convolutions with few outputs in a group, as sums of one input times a vector of weights.

A group's outputs are the vector lanes. That reaches half of the machine's peak with no copy
but the padding, where a matrix product this narrow needs the groups apart. For one device only.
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
from flax_xla_ops._lowering.portable.conv.problem import Method, Problem
from flax_xla_ops._lowering.portable.fusion import materialize, recompute_after
from flax_xla_ops._lowering.portable.unrolling import sum_by_block
from flax_xla_ops._lowering.portable.windows.halo_tiling import HaloTiling, select_rows
from flax_xla_ops._lowering.portable.windows.phases import Phases, by_phase, interleave
from flax_xla_ops._lowering.portable.windows.taps import runs_at, take

_LANES = 8


def _output(x: jax.Array, w: jax.Array, problem: Problem) -> jax.Array:
    tiling = HaloTiling.of(problem.window_dims)
    x = _by_group(materialize(tiling.inputs(x)), problem)

    def apply(part: jax.Array, window_dims: WindowDims, phases: Phases) -> jax.Array:
        rank = len(window_dims)
        weights = materialize(_in_vectors(jnp.moveaxis(part, -2, rank), problem))

        def term(*place: Any) -> jax.Array:
            runs = [*runs_at(place[:-1], window_dims), (place[-1], 1, 1)]
            value = take(x, [*range(1, 1 + rank), x.ndim - 1], runs)
            value = lax.expand_dims(value, range(1 + rank, 1 + rank + len(phases)))
            return value * take(weights, range(rank + 1), [(at, 1, 1) for at in place])

        sizes = weights.shape[: rank + 1]
        y = sum_by_block(term, sizes, _dividing_block(sizes, _terms(problem)), x)
        return interleave(_from_vectors(y, problem), phases)

    return tiling.restore(by_phase(apply, w, tiling.window_dims, problem.pixel_type(x.shape[:1])))


def _kernel_gradient(x: jax.Array, g: jax.Array, problem: Problem) -> jax.Array:
    block = _covering_block([window_dim.out for window_dim in problem.window_dims], _terms(problem))
    pairs = zip(problem.window_dims, block, strict=True)
    tiling = HaloTiling.of(tuple(replace(a, out=ceil_div(a.out, size) * size) for a, size in pairs))
    (x, g), dims = recompute_after(x, g), range(1, 1 + len(block))
    for dim, window_dim in zip(dims, tiling.window_dims, strict=True):
        g = select_rows(g, dim, range(window_dim.out))
    x = _by_group(materialize(tiling.inputs(x)), problem)[..., None]
    g = materialize(_in_vectors(g, problem))[..., None, :]
    by_window = tuple(window_dim.by_window() for window_dim in tiling.window_dims)

    def term(*place: Any) -> jax.Array:
        window = take(x, dims, runs_at(place, by_window))
        return window * take(g, dims, [(at, 1, 1) for at in place])

    gradient = sum_by_block(term, g.shape[1 : dims.stop], block, g).sum(0, problem.dtype)
    return _from_vectors(gradient.swapaxes(-3, -2), problem)


def _terms(problem: Problem) -> int:
    """The most in a pass.

    LLVM unrolls a short sum over one vector instead of vectorising it. Over several vectors,
    it keeps each term's input in a register.
    """
    return 36 if problem.outputs <= _LANES else 20


def _dividing_block(sizes: Sequence[int], most: int) -> list[int]:
    """Neighbouring taps, each with many inputs, so that a pass reads few streams of memory."""
    block: list[int] = []
    for size in reversed(sizes):
        block.insert(0, largest_divisor(size, most // math.prod(block)))
    return block


def _covering_block(sizes: Sequence[int], most: int) -> list[int]:
    """Neighbouring outputs. The last blocks may reach a little past the edge."""
    block: list[int] = []
    for size in reversed(sizes):
        block.insert(0, ceil_div(size, ceil_div(size, most // math.prod(block))))
    return block


def _by_group(x: jax.Array, problem: Problem) -> jax.Array:
    width = x.shape[-1] // problem.groups
    return x.astype(problem.dtype).reshape(*x.shape[:-1], problem.groups, width)


def _in_vectors(x: jax.Array, problem: Problem) -> jax.Array:
    """``[..., groups, outputs]``, with the outputs filled up to whole vectors."""
    x = _by_group(x, problem)
    return jnp.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, -problem.outputs % _LANES)])


def _from_vectors(y: jax.Array, problem: Problem) -> jax.Array:
    return lax.collapse(y[..., : problem.outputs], y.ndim - 2)


BROADCAST_PRODUCTS = Method("broadcast products", _output, _kernel_gradient)

"""Exact rewrites that leave every method less to handle."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax

from flax_xla_ops._core.shapes import ceil_div
from flax_xla_ops._core.windows import WindowDim, dilated_size
from flax_xla_ops._lowering.conv.problem import Problem, Solver


def simplify_before(solve: Solver) -> Solver:
    """Wraps ``solve`` so that it sees no unused tap, and no dilated input in a kernel gradient."""
    return _remove_input_dilation(_drop_unused_taps(solve))


def _drop_unused_taps(solve: Solver) -> Solver:
    """Drops taps that only ever read padding, as most of a 7x7 window on a 2x2 map."""

    def solve_trimmed(x: jax.Array, other: jax.Array, problem: Problem) -> jax.Array:
        kept = [_find_used_taps(window_dim) for window_dim in problem.window_dims]
        window_dims = tuple(
            replace(
                window_dim, window=len(taps), low=window_dim.low - taps.start * window_dim.dilation
            )
            for window_dim, taps in zip(problem.window_dims, kept, strict=True)
        )
        smaller = replace(problem, window_dims=window_dims)
        if not problem.kernel_gradient:
            return solve(x, other[tuple(slice(taps.start, taps.stop) for taps in kept)], smaller)
        dropped = [(t.start, w - t.stop) for t, w in zip(kept, problem.window, strict=True)]
        return jnp.pad(solve(x, other, smaller), [*dropped, (0, 0), (0, 0)])

    return solve_trimmed


def _find_used_taps(window_dim: WindowDim) -> range:
    first = ceil_div(window_dim.low - (window_dim.out - 1) * window_dim.stride, window_dim.dilation)
    end = window_dim.low + dilated_size(window_dim.size, window_dim.input_dilation)
    last = (end - 1) // window_dim.dilation
    return range(max(first, 0), min(last + 1, window_dim.window)) or range(1)


def _remove_input_dilation(solve: Solver) -> Solver:
    """Computes a transposed convolution's kernel gradient by swapping operands, or by padding."""

    def solve_swapped(x: jax.Array, g: jax.Array, problem: Problem) -> jax.Array:
        window_dims = tuple(window_dim.transposed() for window_dim in problem.window_dims)
        mirror = replace(
            problem, window_dims=window_dims, inputs=problem.outputs, outputs=problem.inputs
        )
        gradient = lax.rev(solve_padded(g, x, mirror), range(len(window_dims)))
        gradient = gradient.reshape(*problem.window, problem.outputs, problem.groups, -1)
        return lax.collapse(gradient.swapaxes(-1, -3), len(window_dims) + 1)

    def solve_padded(x: jax.Array, g: jax.Array, problem: Problem) -> jax.Array:
        interior = [(0, 0, window_dim.input_dilation - 1) for window_dim in problem.window_dims]
        x = lax.pad(x, x.dtype.type(0), [(0, 0, 0), *interior, (0, 0, 0)])
        window_dims = tuple(
            replace(window_dim, size=size, input_dilation=1)
            for window_dim, size in zip(problem.window_dims, x.shape[1:-1], strict=True)
        )
        return solve(x, g, replace(problem, window_dims=window_dims))

    def choose(x: jax.Array, other: jax.Array, problem: Problem) -> jax.Array:
        dims = problem.window_dims
        if problem.kernel_gradient and problem.input_is_dilated:
            sparser = math.prod(dim.input_dilation / dim.stride for dim in dims) > 1
            return (solve_swapped if sparser else solve_padded)(x, other, problem)
        # Windows that are mostly padding, as in a transposed convolution of one pixel.
        growth = math.prod(dim.out / dim.size if dim.stride == 1 else 0 for dim in dims)
        swaps = problem.kernel_gradient and growth > 4
        return (solve_swapped if swaps else solve)(x, other, problem)

    return choose

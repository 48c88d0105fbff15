"""Exact rewrites that leave every method less to handle."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax

from flax_xla_ops._core.shapes import ceil_div
from flax_xla_ops._core.windows import WindowDim, dilated_size
from flax_xla_ops._lowering.portable.conv.problem import Problem, Solver
from flax_xla_ops._lowering.portable.windows.taps import take


def simplified(solve: Solver) -> Solver:
    """Wraps ``solve`` so that it meets no idle tap and no dilated input in a gradient."""
    return _without_input_holes(_without_idle_taps(solve))


def _without_idle_taps(solve: Solver) -> Solver:
    """Drops taps that only ever read padding, as most of a 7x7 window on a 2x2 map."""

    def trimmed(x: jax.Array, other: jax.Array, problem: Problem) -> jax.Array:
        kept = [_useful_taps(window_dim) for window_dim in problem.window_dims]
        window_dims = tuple(
            replace(
                window_dim, window=len(taps), low=window_dim.low - taps.start * window_dim.dilation
            )
            for window_dim, taps in zip(problem.window_dims, kept, strict=True)
        )
        smaller = replace(problem, window_dims=window_dims)
        if not problem.kernel_gradient:
            runs = [(taps.start, len(taps), 1) for taps in kept]
            return solve(x, take(other, range(len(window_dims)), runs), smaller)
        dropped = [(t.start, w - t.stop) for t, w in zip(kept, problem.window, strict=True)]
        return jnp.pad(solve(x, other, smaller), [*dropped, (0, 0), (0, 0)])

    return trimmed


def _useful_taps(window_dim: WindowDim) -> range:
    first = ceil_div(window_dim.low - (window_dim.out - 1) * window_dim.stride, window_dim.dilation)
    last = (
        window_dim.low + dilated_size(window_dim.size, window_dim.input_dilation) - 1
    ) // window_dim.dilation
    return range(max(first, 0), min(last + 1, window_dim.window)) or range(1)


def _without_input_holes(solve: Solver) -> Solver:
    """A transposed convolution's kernel gradient is a strided one's, operands swapped."""

    def swapped(x: jax.Array, g: jax.Array, problem: Problem) -> jax.Array:
        window_dims = tuple(window_dim.transposed() for window_dim in problem.window_dims)
        mirror = replace(
            problem, window_dims=window_dims, inputs=problem.outputs, outputs=problem.inputs
        )
        gradient = lax.rev(filled(g, x, mirror), range(len(window_dims)))
        gradient = gradient.reshape(*problem.window, problem.outputs, problem.groups, -1)
        return lax.collapse(gradient.swapaxes(-1, -3), len(window_dims) + 1)

    def filled(x: jax.Array, g: jax.Array, problem: Problem) -> jax.Array:
        lhs_dilation = [(0, 0, window_dim.input_dilation - 1) for window_dim in problem.window_dims]
        x = lax.pad(x, x.dtype.type(0), [(0, 0, 0), *lhs_dilation, (0, 0, 0)])
        window_dims = tuple(
            replace(window_dim, size=size, input_dilation=1)
            for window_dim, size in zip(problem.window_dims, x.shape[1:-1], strict=True)
        )
        return solve(x, g, replace(problem, window_dims=window_dims))

    def choose(x: jax.Array, other: jax.Array, problem: Problem) -> jax.Array:
        if not (problem.kernel_gradient and problem.input_is_dilated):
            return solve(x, other, problem)
        sparser = math.prod(a.input_dilation / a.stride for a in problem.window_dims) > 1
        return (swapped if sparser else filled)(x, other, problem)

    return choose

"""Exact rewrites that leave every method less to handle."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax

from flax_xla_ops.ops.conv.problem import Problem, Solver
from flax_xla_ops.ops.windows.axis import Axis, ceil_div, dilated
from flax_xla_ops.ops.windows.taps import take


def simplified(solve: Solver) -> Solver:
    """Wraps ``solve`` so that it meets no idle tap and no dilated input in a gradient."""
    return _without_input_holes(_without_idle_taps(solve))


def _without_idle_taps(solve: Solver) -> Solver:
    """Drops taps that only ever read padding, as most of a 7x7 window on a 2x2 map."""

    def trimmed(x: jax.Array, other: jax.Array, problem: Problem) -> jax.Array:
        kept = [_useful_taps(axis) for axis in problem.axes]
        axes = tuple(
            replace(axis, window=len(taps), low=axis.low - taps.start * axis.dilation)
            for axis, taps in zip(problem.axes, kept, strict=True)
        )
        smaller = replace(problem, axes=axes)
        if not problem.kernel_gradient:
            runs = [(taps.start, len(taps), 1) for taps in kept]
            return solve(x, take(other, range(len(axes)), runs), smaller)
        dropped = [(t.start, w - t.stop) for t, w in zip(kept, problem.window, strict=True)]
        return jnp.pad(solve(x, other, smaller), [*dropped, (0, 0), (0, 0)])

    return trimmed


def _useful_taps(axis: Axis) -> range:
    first = ceil_div(axis.low - (axis.out - 1) * axis.stride, axis.dilation)
    last = (axis.low + dilated(axis.size, axis.input_dilation) - 1) // axis.dilation
    return range(max(first, 0), min(last + 1, axis.window)) or range(1)


def _without_input_holes(solve: Solver) -> Solver:
    """A transposed convolution's kernel gradient is a strided one's, operands swapped."""

    def swapped(x: jax.Array, g: jax.Array, problem: Problem) -> jax.Array:
        axes = tuple(axis.transposed() for axis in problem.axes)
        mirror = replace(problem, axes=axes, inputs=problem.outputs, outputs=problem.inputs)
        gradient = lax.rev(filled(g, x, mirror), range(len(axes)))
        gradient = gradient.reshape(*problem.window, problem.outputs, problem.groups, -1)
        return lax.collapse(gradient.swapaxes(-1, -3), len(axes) + 1)

    def filled(x: jax.Array, g: jax.Array, problem: Problem) -> jax.Array:
        holes = [(0, 0, axis.input_dilation - 1) for axis in problem.axes]
        x = lax.pad(x, x.dtype.type(0), [(0, 0, 0), *holes, (0, 0, 0)])
        axes = tuple(
            replace(axis, size=size, input_dilation=1)
            for axis, size in zip(problem.axes, x.shape[1:-1], strict=True)
        )
        return solve(x, g, replace(problem, axes=axes))

    def choose(x: jax.Array, other: jax.Array, problem: Problem) -> jax.Array:
        if not (problem.kernel_gradient and problem.input_is_dilated):
            return solve(x, other, problem)
        sparser = math.prod(a.input_dilation / a.stride for a in problem.axes) > 1
        return (swapped if sparser else filled)(x, other, problem)

    return choose

"""Trading a stride, or the holes in an input, for channels. For one device and one group."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax

from flax_xla_ops._core.fusion import recompute_after
from flax_xla_ops.ops.conv.problem import Method, Problem
from flax_xla_ops.ops.windows.axis import Axis, ceil_div
from flax_xla_ops.ops.windows.frame import select_rows
from flax_xla_ops.ops.windows.taps import take


def unit_steps(problem: Problem) -> Problem:
    """What ``on_unit_steps`` solves instead."""
    inputs = problem.inputs * math.prod(axis.stride for axis in problem.axes)
    outputs = problem.outputs * math.prod(axis.input_dilation for axis in problem.axes)
    return replace(
        problem, axes=tuple(map(_unit_axis, problem.axes)), inputs=inputs, outputs=outputs
    )


def on_unit_steps(inner: Method) -> Method:
    """A strided convolution on blocks of pixels, or a transposed one that makes such blocks."""

    def output(x: jax.Array, w: jax.Array, problem: Problem) -> jax.Array:
        plain, rank = unit_steps(problem), len(problem.axes)
        sizes = [axis.stride * axis.input_dilation for axis in problem.axes]
        for dim, (axis, size) in enumerate(zip(plain.axes, sizes, strict=True)):
            w = select_rows(w, dim, range(axis.window * size))
        w = _in_blocks(w, 0, sizes)  # [*window, *block, inputs, outputs]
        if not problem.input_is_dilated:
            return inner(_blocks_of(x, problem), lax.collapse(w, rank, w.ndim - 1), plain)
        w = jnp.moveaxis(lax.rev(w, range(rank, 2 * rank)), -2, rank)
        y = inner(x, lax.collapse(w, rank + 1), plain)
        y = _from_blocks(y.reshape(*y.shape[:-1], *sizes, problem.outputs), 1, rank)
        return take(y, range(1, 1 + rank), [(_shift(a), a.out, 1) for a in problem.axes])

    def kernel_gradient(x: jax.Array, g: jax.Array, problem: Problem) -> jax.Array:
        (x, g), rank = recompute_after(x, g), len(problem.axes)
        gradient = inner(_blocks_of(x, problem), g, unit_steps(problem))
        block = (*(axis.stride for axis in problem.axes), problem.inputs, problem.outputs)
        gradient = _from_blocks(gradient.reshape(*gradient.shape[:rank], *block), 0, rank)
        return take(gradient, range(rank), [(0, size, 1) for size in problem.window])

    return Method(f"{inner.name}, on blocks of pixels", output, kernel_gradient)


def _unit_axis(axis: Axis) -> Axis:
    holes = axis.input_dilation
    window = ceil_div(axis.window, axis.stride * holes)
    if holes == 1:
        return Axis(axis.out + window - 1, window, axis.out)
    out = ceil_div(axis.out + _shift(axis), holes)
    return Axis(axis.size, window, out, low=(axis.low + _shift(axis)) // holes)


def _shift(axis: Axis) -> int:
    """Outputs to add in front, so that all in a block read the same inputs."""
    return (-1 - axis.low) % axis.input_dilation


def _blocks_of(x: jax.Array, problem: Problem) -> jax.Array:
    for dim, axis in enumerate(problem.axes, 1):
        x = select_rows(x, dim, range(-axis.low, _unit_axis(axis).size * axis.stride - axis.low))
    return lax.collapse(_in_blocks(x, 1, [axis.stride for axis in problem.axes]), x.ndim - 1)


def _in_blocks(x: jax.Array, first: int, sizes: list[int]) -> jax.Array:
    """Cuts the dimensions from ``first`` into ``[*blocks, *sizes]``."""
    end = first + len(sizes)
    cut = [
        n
        for size, whole in zip(sizes, x.shape[first:end], strict=True)
        for n in (whole // size, size)
    ]
    x = x.reshape(*x.shape[:first], *cut, *x.shape[end:])
    return jnp.moveaxis(x, range(first + 1, first + len(cut), 2), range(end, first + len(cut)))


def _from_blocks(x: jax.Array, first: int, rank: int) -> jax.Array:
    x = jnp.moveaxis(
        x, range(first + rank, first + 2 * rank), range(first + 1, first + 2 * rank, 2)
    )
    for dim in range(first, first + rank):
        x = lax.collapse(x, dim, dim + 2)
    return x

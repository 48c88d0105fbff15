"""Trading a stride, or the holes in an input, for channels. For one device and one group."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax

from flax_xla_ops._core.shapes import ceil_div
from flax_xla_ops._core.windows import WindowDim
from flax_xla_ops._lowering.portable.conv.problem import Method, Problem
from flax_xla_ops._lowering.portable.fusion import recompute_after
from flax_xla_ops._lowering.portable.windows.halo_tiling import select_rows
from flax_xla_ops._lowering.portable.windows.taps import take


def space_to_depth_problem(problem: Problem) -> Problem:
    """What ``space_to_depth`` solves instead."""
    inputs = problem.inputs * math.prod(window_dim.stride for window_dim in problem.window_dims)
    outputs = problem.outputs * math.prod(
        window_dim.input_dilation for window_dim in problem.window_dims
    )
    return replace(
        problem,
        window_dims=tuple(map(_unit_axis, problem.window_dims)),
        inputs=inputs,
        outputs=outputs,
    )


def space_to_depth(inner: Method) -> Method:
    """A strided convolution on blocks of pixels, or a transposed one that makes such blocks."""

    def output(x: jax.Array, w: jax.Array, problem: Problem) -> jax.Array:
        plain, rank = space_to_depth_problem(problem), len(problem.window_dims)
        sizes = [
            window_dim.stride * window_dim.input_dilation for window_dim in problem.window_dims
        ]
        for dim, (window_dim, size) in enumerate(zip(plain.window_dims, sizes, strict=True)):
            w = select_rows(w, dim, range(window_dim.window * size))
        w = _in_blocks(w, 0, sizes)  # [*window, *block, inputs, outputs]
        if not problem.input_is_dilated:
            return inner(_blocks_of(x, problem), lax.collapse(w, rank, w.ndim - 1), plain)
        w = jnp.moveaxis(lax.rev(w, range(rank, 2 * rank)), -2, rank)
        y = inner(x, lax.collapse(w, rank + 1), plain)
        y = _from_blocks(y.reshape(*y.shape[:-1], *sizes, problem.outputs), 1, rank)
        return take(y, range(1, 1 + rank), [(_shift(a), a.out, 1) for a in problem.window_dims])

    def kernel_gradient(x: jax.Array, g: jax.Array, problem: Problem) -> jax.Array:
        (x, g), rank = recompute_after(x, g), len(problem.window_dims)
        gradient = inner(_blocks_of(x, problem), g, space_to_depth_problem(problem))
        block = (
            *(window_dim.stride for window_dim in problem.window_dims),
            problem.inputs,
            problem.outputs,
        )
        gradient = _from_blocks(gradient.reshape(*gradient.shape[:rank], *block), 0, rank)
        return take(gradient, range(rank), [(0, size, 1) for size in problem.window])

    return Method(f"{inner.name}, on blocks of pixels", output, kernel_gradient)


def _unit_axis(window_dim: WindowDim) -> WindowDim:
    lhs_dilation = window_dim.input_dilation
    window = ceil_div(window_dim.window, window_dim.stride * lhs_dilation)
    if lhs_dilation == 1:
        return WindowDim(window_dim.out + window - 1, window, window_dim.out)
    out = ceil_div(window_dim.out + _shift(window_dim), lhs_dilation)
    return WindowDim(
        window_dim.size, window, out, low=(window_dim.low + _shift(window_dim)) // lhs_dilation
    )


def _shift(window_dim: WindowDim) -> int:
    """Outputs to add in front, so that all in a block read the same inputs."""
    return (-1 - window_dim.low) % window_dim.input_dilation


def _blocks_of(x: jax.Array, problem: Problem) -> jax.Array:
    for dim, window_dim in enumerate(problem.window_dims, 1):
        x = select_rows(
            x,
            dim,
            range(
                -window_dim.low, _unit_axis(window_dim).size * window_dim.stride - window_dim.low
            ),
        )
    return lax.collapse(
        _in_blocks(x, 1, [window_dim.stride for window_dim in problem.window_dims]), x.ndim - 1
    )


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

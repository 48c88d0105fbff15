"""Trades a stride, or an input dilation, for channels. For one device and one group."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax

from flax_xla_ops._core.shapes import ceil_div
from flax_xla_ops._core.windows import WindowDim
from flax_xla_ops._lowering.conv.problem import Method, Problem
from flax_xla_ops._lowering.portable.fusion import recompute_after
from flax_xla_ops._lowering.portable.windows.halo_tiling import pad_or_crop
from flax_xla_ops._lowering.portable.windows.taps import strided_slice


def space_to_depth_problem(problem: Problem) -> Problem:
    """Returns the problem, with no stride or input dilation, that ``space_to_depth`` solves."""
    inputs = problem.inputs * math.prod(window_dim.stride for window_dim in problem.window_dims)
    outputs = problem.outputs * math.prod(
        window_dim.input_dilation for window_dim in problem.window_dims
    )
    return replace(
        problem,
        window_dims=tuple(map(_to_unit_stride, problem.window_dims)),
        inputs=inputs,
        outputs=outputs,
    )


def space_to_depth(inner: Method) -> Method:
    """Runs a strided convolution on blocks of pixels, or makes a transposed one produce them."""

    def output(x: jax.Array, w: jax.Array, problem: Problem) -> jax.Array:
        plain, rank = space_to_depth_problem(problem), len(problem.window_dims)
        sizes = [
            window_dim.stride * window_dim.input_dilation for window_dim in problem.window_dims
        ]
        for dim, (window_dim, size) in enumerate(zip(plain.window_dims, sizes, strict=True)):
            w = pad_or_crop(w, dim, range(window_dim.window * size))
        w = _split_blocks(w, 0, sizes)  # [*window, *block, inputs, outputs]
        if not problem.input_is_dilated:
            return inner(_fold_input(x, problem), lax.collapse(w, rank, w.ndim - 1), plain)
        w = jnp.moveaxis(lax.rev(w, range(rank, 2 * rank)), -2, rank)
        y = inner(x, lax.collapse(w, rank + 1), plain)
        y = _merge_blocks(y.reshape(*y.shape[:-1], *sizes, problem.outputs), 1, rank)
        return strided_slice(
            y,
            range(1, 1 + rank),
            [(_count_extra_outputs(a), a.out, 1) for a in problem.window_dims],
        )

    def kernel_gradient(x: jax.Array, g: jax.Array, problem: Problem) -> jax.Array:
        (x, g), rank = recompute_after(x, g), len(problem.window_dims)
        gradient = inner(_fold_input(x, problem), g, space_to_depth_problem(problem))
        block = (
            *(window_dim.stride for window_dim in problem.window_dims),
            problem.inputs,
            problem.outputs,
        )
        gradient = _merge_blocks(gradient.reshape(*gradient.shape[:rank], *block), 0, rank)
        return strided_slice(gradient, range(rank), [(0, size, 1) for size in problem.window])

    return Method(f"{inner.name}, on blocks of pixels", output, kernel_gradient)


def _to_unit_stride(window_dim: WindowDim) -> WindowDim:
    lhs_dilation = window_dim.input_dilation
    window = ceil_div(window_dim.window, window_dim.stride * lhs_dilation)
    if lhs_dilation == 1:
        return WindowDim(window_dim.out + window - 1, window, window_dim.out)
    out = ceil_div(window_dim.out + _count_extra_outputs(window_dim), lhs_dilation)
    return WindowDim(
        window_dim.size,
        window,
        out,
        low=(window_dim.low + _count_extra_outputs(window_dim)) // lhs_dilation,
    )


def _count_extra_outputs(window_dim: WindowDim) -> int:
    """Returns how many outputs to add in front, so that all in a block read the same inputs."""
    return (-1 - window_dim.low) % window_dim.input_dilation


def _fold_input(x: jax.Array, problem: Problem) -> jax.Array:
    for dim, window_dim in enumerate(problem.window_dims, 1):
        length = _to_unit_stride(window_dim).size * window_dim.stride
        x = pad_or_crop(x, dim, range(-window_dim.low, length - window_dim.low))
    strides = [window_dim.stride for window_dim in problem.window_dims]
    return lax.collapse(_split_blocks(x, 1, strides), x.ndim - 1)


def _split_blocks(x: jax.Array, first: int, sizes: list[int]) -> jax.Array:
    """Splits the dimensions from ``first`` into ``[*blocks, *sizes]``."""
    end = first + len(sizes)
    split = [
        n
        for size, length in zip(sizes, x.shape[first:end], strict=True)
        for n in (length // size, size)
    ]
    x = x.reshape(*x.shape[:first], *split, *x.shape[end:])
    return jnp.moveaxis(x, range(first + 1, first + len(split), 2), range(end, first + len(split)))


def _merge_blocks(x: jax.Array, first: int, rank: int) -> jax.Array:
    x = jnp.moveaxis(
        x, range(first + rank, first + 2 * rank), range(first + 1, first + 2 * rank, 2)
    )
    for dim in range(first, first + rank):
        x = lax.collapse(x, dim, dim + 2)
    return x

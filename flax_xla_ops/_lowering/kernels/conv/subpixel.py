"""Rewrites a strided or transposed convolution as a plain one with more channels.

A stride becomes space-to-depth on the input, and an input dilation depth-to-space on the output.
Only windows that are whole multiples of the step are rewritten. Others would need weights of zero,
which would carry a NaN to outputs that do not read it.
"""

import math
from collections.abc import Iterable
from dataclasses import replace

import jax
from jax import lax

from flax_xla_ops._core.windows import WindowDim
from flax_xla_ops._lowering.conv.problem import Problem, Solver


def to_subpixel(problem: Problem) -> Problem | None:
    """Returns the plain convolution, or ``None`` if there is none or it is ``problem`` itself."""
    dims = _get_dims(problem)
    strides, periods = math.prod(d.stride for d in dims), math.prod(d.input_dilation for d in dims)
    is_whole = all(d.dilation == 1 and d.window % (d.stride * d.input_dilation) == 0 for d in dims)
    if not is_whole or (strides > 1) == (periods > 1):
        return None
    return replace(
        problem,
        window_dims=tuple(map(_to_plain_dim, dims)),
        inputs=problem.inputs * strides,
        outputs=problem.outputs * periods,
    )


def solve_as_subpixel(solve: Solver, x: jax.Array, other: jax.Array, problem: Problem) -> jax.Array:
    """Solves ``problem``, given a way to ``solve`` the convolution that ``to_subpixel`` returns."""
    plain = to_subpixel(problem)
    assert plain is not None
    if plain.outputs > problem.outputs:
        return _solve_transposed(solve, x, other, problem, plain)
    dims = problem.window_dims
    strides, groups = [dim.stride for dim in dims], problem.groups
    pads = [(d.low, d.high, 0) if d.stride > 1 else (0, 0, 0) for d in dims]
    x = lax.pad(x, x.dtype.type(0), [(0, 0, 0), *pads, (0, 0, 0)])
    x = _space_to_depth(x, strides, groups)
    if not problem.kernel_gradient:
        weights = _space_to_depth(lax.collapse(other, len(dims))[None], strides)
        return solve(x, weights.reshape(*plain.window, plain.inputs, -1), plain)
    gradient = lax.collapse(solve(x, other, plain), len(dims))
    return _depth_to_space(gradient[None], strides).reshape(*problem.window, problem.inputs, -1)


def _solve_transposed(
    solve: Solver, x: jax.Array, weights: jax.Array, problem: Problem, plain: Problem
) -> jax.Array:
    dims, groups = _get_dims(problem), problem.groups
    periods, rank = [dim.input_dilation for dim in dims], len(dims)
    # Within a period, later outputs take earlier taps.
    weights = weights.reshape(*_interleave(plain.window, periods), *weights.shape[-2:])
    weights = lax.rev(weights, range(1, 2 * rank, 2)).reshape(1, *problem.window, -1)
    weights = _space_to_depth(weights, periods, problem.inputs * groups)
    y = solve(x, weights.reshape(*plain.window, problem.inputs, -1), plain)
    firsts = (_shift(dim) % dim.input_dilation for dim in dims)
    kept = (slice(first, first + dim.out) for first, dim in zip(firsts, dims, strict=True))
    return _depth_to_space(y, periods, groups)[:, *kept]


def _get_dims(problem: Problem) -> list[WindowDim]:
    """A single input has no gaps, so it can count as dilated by a whole window."""
    return [
        replace(dim, input_dilation=dim.window)
        if dim.size == dim.stride == 1 and not problem.kernel_gradient
        else dim
        for dim in problem.window_dims
    ]


def _shift(dim: WindowDim) -> int:
    """Returns the first output's position, counted so that each period reads the same inputs."""
    return dim.input_dilation - 1 - dim.low


def _to_plain_dim(dim: WindowDim) -> WindowDim:
    window = dim.window // (dim.stride * dim.input_dilation)
    if dim.stride > 1:
        return WindowDim(dim.out + window - 1, window, dim.out)
    first, last = ((_shift(dim) + output) // dim.input_dilation for output in (0, dim.out - 1))
    return WindowDim(dim.size, window, last - first + 1, low=-first)


def _space_to_depth(x: jax.Array, steps: list[int], groups: int = 1) -> jax.Array:
    """Maps ``[n, *(size * step), groups * c]`` to ``[n, *size, groups * steps * c]``."""
    rank, sizes = len(steps), [n // step for n, step in zip(x.shape[1:-1], steps, strict=True)]
    x = x.reshape(len(x), *_interleave(sizes, steps), groups, -1)
    x = x.transpose(0, *range(1, 2 * rank + 2, 2), *range(2, 2 * rank + 3, 2))
    return lax.collapse(x, rank + 1)


def _depth_to_space(x: jax.Array, steps: list[int], groups: int = 1) -> jax.Array:
    """Undoes ``_space_to_depth``."""
    rank, sizes = len(steps), x.shape[1:-1]
    x = x.reshape(len(x), *sizes, groups, *steps, -1)
    x = x.transpose(0, *_interleave(range(1, rank + 2), range(rank + 2, 2 * rank + 3)))
    return x.reshape(len(x), *(n * step for n, step in zip(sizes, steps, strict=True)), -1)


def _interleave(a: Iterable[int], b: Iterable[int]) -> list[int]:
    return [item for pair in zip(a, b, strict=True) for item in pair]

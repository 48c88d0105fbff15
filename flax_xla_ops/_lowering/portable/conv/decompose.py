"""Methods that reduce a convolution to simpler ones, solved by another method."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flax_xla_ops._core.meshes import constrain_unsharded
from flax_xla_ops._core.windows import WindowDim
from flax_xla_ops._lowering.conv.problem import Method, Problem
from flax_xla_ops._lowering.portable.fusion import recompute_after, schedule_after
from flax_xla_ops._lowering.portable.unrolling import map_range
from flax_xla_ops._lowering.portable.windows.halo_tiling import HaloTiling
from flax_xla_ops._lowering.portable.windows.taps import read_tap, strided_slice


def loop_over_chunks(inner: Method, size: int) -> Method:
    """Loops over ``size`` examples at a time, so that temporaries stay in the cache.

    For one device only.
    """

    def split_chunks(x: jax.Array) -> jax.Array:
        return x.reshape(-1, size, *x.shape[1:])

    def output(x: jax.Array, w: jax.Array, problem: Problem) -> jax.Array:
        def solve_chunk(index: jax.Array) -> jax.Array:
            return inner(
                strided_slice(x, [0], [(index * size, size, 1)]), w, replace(problem, batch=size)
            )

        return lax.collapse(map_range(solve_chunk, problem.batch // size, x), 0, 2)

    def kernel_gradient(x: jax.Array, g: jax.Array, problem: Problem) -> jax.Array:
        def add(total: jax.Array, chunk: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
            return total + inner(*chunk, replace(problem, batch=size)), None

        zero = jnp.zeros((*problem.window, problem.inputs, g.shape[-1]), problem.dtype)
        x, g = recompute_after(x, g)
        return lax.scan(add, schedule_after(zero, g), (split_chunks(x), split_chunks(g)))[0]

    return Method(f"{inner.name}, in chunks of {size}", output, kernel_gradient)


def delay_kernel(inner: Method) -> Method:
    """Makes the kernel wait for the input, for a method that enlarges it. For one device only."""

    def output(x: jax.Array, w: jax.Array, problem: Problem) -> jax.Array:
        return inner(x, schedule_after(w, x), problem)

    return Method(inner.name, output, inner)


def unshard_channels(inner: Method) -> Method:
    """All-gathers sharded channels once, up front, for groups that would straddle devices."""

    def solve(x: jax.Array, other: jax.Array, problem: Problem) -> jax.Array:
        return constrain_unsharded(
            inner(constrain_unsharded(x, -1), constrain_unsharded(other, -1), problem), -1
        )

    return Method(inner.name, solve, solve)


def single_group_problem(problem: Problem) -> Problem:
    return replace(problem, groups=1)


def loop_over_groups(inner: Method) -> Method:
    """Loops over the groups, each as a dense convolution."""

    def solve(x: jax.Array, other: jax.Array, problem: Problem) -> jax.Array:
        def solve_group(index: jax.Array) -> jax.Array:
            group_x = strided_slice(x, [x.ndim - 1], [(index * problem.inputs, problem.inputs, 1)])
            outputs = (index * problem.outputs, problem.outputs, 1)
            return inner(
                group_x,
                strided_slice(other, [x.ndim - 1], [outputs]),
                single_group_problem(problem),
            )

        result = map_range(solve_group, problem.groups, None if problem.on_a_mesh else x)
        return lax.collapse(jnp.moveaxis(result, 0, -2), result.ndim - 2)

    return Method(f"{inner.name}, group by group", solve, solve)


def merged_groups_problem(problem: Problem, count: int) -> Problem:
    return replace(
        problem,
        groups=problem.groups // count,
        inputs=problem.inputs * count,
        outputs=problem.outputs * count,
    )


def merge_groups(inner: Method, count: int) -> Method:
    """Joins every ``count`` groups into one with a block-diagonal kernel.

    The zeros waste multiplications, but make the matrices wide enough to run at full speed.
    """

    def mask_off_diagonal(blocks: jax.Array, problem: Problem) -> jax.Array:
        """Zeroes ``[*window, count, inputs, groups * outputs]`` off the diagonal."""
        diagonal = np.arange(problem.groups * problem.outputs) // problem.outputs % count
        return jnp.where(np.arange(count)[:, None, None] == diagonal, blocks, 0)

    def output(x: jax.Array, w: jax.Array, problem: Problem) -> jax.Array:
        blocks = mask_off_diagonal(jnp.expand_dims(w, -3), problem)
        return inner(
            x, lax.collapse(blocks, w.ndim - 2, w.ndim), merged_groups_problem(problem, count)
        )

    def kernel_gradient(x: jax.Array, g: jax.Array, problem: Problem) -> jax.Array:
        blocks = inner(x, g, merged_groups_problem(problem, count))
        blocks = blocks.reshape(*problem.window, count, problem.inputs, -1)
        return mask_off_diagonal(blocks, problem).sum(-3, problem.dtype)

    return Method(f"{inner.name}, on merged groups", output, kernel_gradient)


def single_plane_problem(problem: Problem) -> Problem:
    depth, *plane = problem.window_dims
    return replace(
        problem,
        batch=problem.batch * depth.out,
        window_dims=tuple(plane),
        inputs=problem.inputs * depth.window,
    )


def fold_depth(inner: Method) -> Method:
    """Folds away the first spatial dimension of a dense convolution. For one device only.

    Each output plane becomes an example, and the planes that it reads its channels.
    """

    def stack_planes(x: jax.Array, problem: Problem) -> jax.Array:
        unchanged = (WindowDim(a.size, 1, a.size) for a in problem.window_dims[1:])
        tiling = HaloTiling.plan((problem.window_dims[0], *unchanged))
        tiled = tiling.tile_input(x)
        taps = [
            read_tap(tiled, index, tiling.window_dims)
            for index in range(problem.window_dims[0].window)
        ]
        return lax.collapse(jnp.concatenate(taps, -1), 0, 2)

    def output(x: jax.Array, w: jax.Array, problem: Problem) -> jax.Array:
        w = lax.collapse(jnp.moveaxis(w, 0, -3), w.ndim - 3, w.ndim - 1)
        y = inner(stack_planes(x, problem), w, single_plane_problem(problem))
        return y.reshape(x.shape[0], problem.window_dims[0].out, *y.shape[1:])

    def kernel_gradient(x: jax.Array, g: jax.Array, problem: Problem) -> jax.Array:
        folded = inner(
            stack_planes(x, problem), lax.collapse(g, 0, 2), single_plane_problem(problem)
        )
        unfolded = folded.reshape(*folded.shape[:-2], -1, problem.inputs, problem.outputs)
        return jnp.moveaxis(unfolded, -3, 0)

    return Method(f"{inner.name}, plane by plane", output, kernel_gradient)

"""Methods that reduce a convolution to simpler ones, solved by another method."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flax_xla_ops._core.meshes import constrain_unsharded
from flax_xla_ops._core.windows import WindowDim
from flax_xla_ops._lowering.portable.conv.problem import Method, Problem
from flax_xla_ops._lowering.portable.fusion import recompute_after, schedule_after
from flax_xla_ops._lowering.portable.unrolling import map_range
from flax_xla_ops._lowering.portable.windows.halo_tiling import HaloTiling
from flax_xla_ops._lowering.portable.windows.taps import take, tap


def in_chunks(inner: Method, size: int) -> Method:
    """A loop over ``size`` examples at a time, whose temporaries stay in the cache.

    For one device only.
    """

    def chunks(x: jax.Array) -> jax.Array:
        return x.reshape(-1, size, *x.shape[1:])

    def output(x: jax.Array, w: jax.Array, problem: Problem) -> jax.Array:
        def of_chunk(index: jax.Array) -> jax.Array:
            return inner(take(x, [0], [(index * size, size, 1)]), w, replace(problem, batch=size))

        return lax.collapse(map_range(of_chunk, problem.batch // size, x), 0, 2)

    def kernel_gradient(x: jax.Array, g: jax.Array, problem: Problem) -> jax.Array:
        def add(total: jax.Array, chunk: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
            return total + inner(*chunk, replace(problem, batch=size)), None

        zero = jnp.zeros((*problem.window, problem.inputs, g.shape[-1]), problem.dtype)
        x, g = recompute_after(x, g)
        return lax.scan(add, schedule_after(zero, g), (chunks(x), chunks(g)))[0]

    return Method(f"{inner.name}, in chunks of {size}", output, kernel_gradient)


def with_late_kernel(inner: Method) -> Method:
    """For a method that makes a larger kernel. For one device only."""

    def output(x: jax.Array, w: jax.Array, problem: Problem) -> jax.Array:
        return inner(x, schedule_after(w, x), problem)

    return Method(inner.name, output, inner)


def on_whole_channels(inner: Method) -> Method:
    """Gathers split channels once, up front. For groups that would straddle devices."""

    def solve(x: jax.Array, other: jax.Array, problem: Problem) -> jax.Array:
        return constrain_unsharded(
            inner(constrain_unsharded(x, -1), constrain_unsharded(other, -1), problem), -1
        )

    return Method(inner.name, solve, solve)


def one_group(problem: Problem) -> Problem:
    return replace(problem, groups=1)


def group_by_group(inner: Method) -> Method:
    """A loop over the groups, each a dense convolution."""

    def solve(x: jax.Array, other: jax.Array, problem: Problem) -> jax.Array:
        def of_group(index: jax.Array) -> jax.Array:
            own_x = take(x, [x.ndim - 1], [(index * problem.inputs, problem.inputs, 1)])
            outputs = (index * problem.outputs, problem.outputs, 1)
            return inner(own_x, take(other, [x.ndim - 1], [outputs]), one_group(problem))

        result = map_range(of_group, problem.groups, None if problem.on_a_mesh else x)
        return lax.collapse(jnp.moveaxis(result, 0, -2), result.ndim - 2)

    return Method(f"{inner.name}, group by group", solve, solve)


def merged(problem: Problem, count: int) -> Problem:
    return replace(
        problem,
        groups=problem.groups // count,
        inputs=problem.inputs * count,
        outputs=problem.outputs * count,
    )


def merging_groups(inner: Method, count: int) -> Method:
    """Joins every ``count`` groups into one with a block-diagonal kernel.

    The zeros waste products, but make the matrices wide enough to run at full speed.
    """

    def own_blocks(blocks: jax.Array, problem: Problem) -> jax.Array:
        """Zeroes ``[*window, count, inputs, groups * outputs]`` off the diagonal."""
        place = np.arange(problem.groups * problem.outputs) // problem.outputs % count
        return jnp.where(np.arange(count)[:, None, None] == place, blocks, 0)

    def output(x: jax.Array, w: jax.Array, problem: Problem) -> jax.Array:
        blocks = own_blocks(jnp.expand_dims(w, -3), problem)
        return inner(x, lax.collapse(blocks, w.ndim - 2, w.ndim), merged(problem, count))

    def kernel_gradient(x: jax.Array, g: jax.Array, problem: Problem) -> jax.Array:
        blocks = inner(x, g, merged(problem, count))
        blocks = blocks.reshape(*problem.window, count, problem.inputs, -1)
        return own_blocks(blocks, problem).sum(-3, problem.dtype)

    return Method(f"{inner.name}, on merged groups", output, kernel_gradient)


def one_plane(problem: Problem) -> Problem:
    depth, *plane = problem.window_dims
    return replace(
        problem,
        batch=problem.batch * depth.out,
        window_dims=tuple(plane),
        inputs=problem.inputs * depth.window,
    )


def plane_by_plane(inner: Method) -> Method:
    """A dense convolution with its first axis folded away. For one device only.

    Each output plane becomes an example, and the planes that it reads its channels.
    """

    def planes(x: jax.Array, problem: Problem) -> jax.Array:
        whole = (WindowDim(a.size, 1, a.size) for a in problem.window_dims[1:])
        tiling = HaloTiling.of((problem.window_dims[0], *whole))
        tiled = tiling.inputs(x)
        taps = [
            tap(tiled, index, tiling.window_dims) for index in range(problem.window_dims[0].window)
        ]
        return lax.collapse(jnp.concatenate(taps, -1), 0, 2)

    def output(x: jax.Array, w: jax.Array, problem: Problem) -> jax.Array:
        w = lax.collapse(jnp.moveaxis(w, 0, -3), w.ndim - 3, w.ndim - 1)
        y = inner(planes(x, problem), w, one_plane(problem))
        return y.reshape(x.shape[0], problem.window_dims[0].out, *y.shape[1:])

    def kernel_gradient(x: jax.Array, g: jax.Array, problem: Problem) -> jax.Array:
        folded = inner(planes(x, problem), lax.collapse(g, 0, 2), one_plane(problem))
        unfolded = folded.reshape(*folded.shape[:-2], -1, problem.inputs, problem.outputs)
        return jnp.moveaxis(unfolded, -3, 0)

    return Method(f"{inner.name}, plane by plane", output, kernel_gradient)

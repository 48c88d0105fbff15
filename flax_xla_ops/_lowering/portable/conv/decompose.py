"""Methods that reduce a convolution to simpler ones, solved by another method."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flax_xla_ops._core.meshes import constrain_unsharded
from flax_xla_ops._lowering.conv.problem import Method, Problem
from flax_xla_ops._lowering.portable.unrolling import map_range
from flax_xla_ops._lowering.portable.windows.taps import strided_slice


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

        result = map_range(solve_group, problem.groups)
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

    The zeros waste multiplications, but make the matrices wide enough to run at full speed. They
    would carry a NaN or an infinity to the outputs of other groups: see ``check_finite``.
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


def check_finite(fast: Method, exact: Method) -> Method:
    """Runs ``fast`` if the whole input is finite, and otherwise ``exact``."""

    def solve(x: jax.Array, other: jax.Array, problem: Problem) -> jax.Array:
        branches = (partial(method, problem=problem) for method in (fast, exact))
        return lax.cond(jnp.isfinite(x).all(), *branches, x, other)

    return Method(fast.name, solve, solve)

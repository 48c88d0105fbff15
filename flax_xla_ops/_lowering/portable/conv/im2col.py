"""Convolution as one matmul with its windows copied out (im2col).

No two dimensions are merged before XLA has partitioned the matmul, so it follows
any sharding of the batch, the rows or the channels.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from flax_xla_ops._core.windows import WindowDims, tap_count
from flax_xla_ops._lowering.conv.problem import Method, Problem
from flax_xla_ops._lowering.portable.fusion import materialize, recompute_after
from flax_xla_ops._lowering.portable.windows.halo_tiling import HaloTiling
from flax_xla_ops._lowering.portable.windows.phases import Phases, interleave_phases, map_phases
from flax_xla_ops._lowering.portable.windows.taps import extract_patches, read_tap


def _compute_output(x: jax.Array, w: jax.Array, problem: Problem) -> jax.Array:
    tiling = HaloTiling.plan(problem.window_dims, problem.partitioning)
    x = _tile_input(x, tiling, problem)
    rank, grouped = len(tiling.window_dims), int(problem.groups > 1)

    def apply(subkernel: jax.Array, window_dims: WindowDims, phases: Phases) -> jax.Array:
        windows, subkernel = (
            _extract_windows(x, window_dims),
            _move_groups_first(subkernel, problem),
        )
        inside = range(windows.ndim - 1 - rank, windows.ndim)
        taps = range(grouped, grouped + rank)
        y = _dot(windows, subkernel, inside, [*taps, subkernel.ndim - 2], problem)
        return interleave_phases(y, phases)

    pixel = problem.pixel_type(x.shape[grouped : -1 - rank])
    return tiling.untile_output(map_phases(apply, w, tiling.window_dims, pixel))


def _compute_kernel_gradient(x: jax.Array, g: jax.Array, problem: Problem) -> jax.Array:
    tiling = HaloTiling.plan(problem.window_dims, problem.partitioning)
    grouped = int(problem.groups > 1)
    g = _move_groups_first(tiling.tile_output(g), problem)
    x, g = recompute_after(tiling.all_gather(x), g)
    windows = _extract_windows(_tile_input(x, tiling, problem), tiling.window_dims)
    pixels = range(grouped, g.ndim - 1)
    gradient = _dot(windows, g, pixels, pixels, problem)
    return gradient.reshape(*problem.window, problem.inputs, -1)


def _tile_input(x: jax.Array, tiling: HaloTiling, problem: Problem) -> jax.Array:
    x = _move_groups_first(tiling.tile_input(x), problem)
    return x if problem.taps == 1 else materialize(x)


def _extract_windows(x: jax.Array, window_dims: WindowDims) -> jax.Array:
    if tap_count(window_dims) > 1:
        return extract_patches(x, window_dims)
    return jnp.expand_dims(read_tap(x, 0, window_dims), range(-1 - len(window_dims), -1))


def _move_groups_first(x: jax.Array, problem: Problem) -> jax.Array:
    if problem.groups == 1:
        return x
    grouped = x.reshape(*x.shape[:-1], problem.groups, x.shape[-1] // problem.groups)
    return jnp.moveaxis(grouped, -2, 0)


def _dot(
    a: jax.Array, b: jax.Array, a_dims: Sequence[int], b_dims: Sequence[int], problem: Problem
) -> jax.Array:
    """Contracts each group's operands, and puts the groups back among the channels."""
    groups = (0,) if problem.groups > 1 else ()
    numbers = ((tuple(a_dims), tuple(b_dims)), (groups, groups))
    y = lax.dot_general(a, b, numbers, lax.Precision.HIGHEST, problem.dtype)
    return lax.collapse(jnp.moveaxis(y, 0, -2), y.ndim - 2) if groups else y


MATRIX_PRODUCT = Method("matrix product", _compute_output, _compute_kernel_gradient)

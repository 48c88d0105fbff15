"""Depthwise and narrow grouped convolutions, as sums of shifted elementwise products.

The channels are the vector lanes. A group with several inputs is one depthwise
convolution for each of them, so no group ever reads another's values.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from flax_xla_ops._core.windows import spatial_dims, tap_count
from flax_xla_ops._lowering.conv.problem import Method, Problem
from flax_xla_ops._lowering.portable.fusion import materialize, recompute_after
from flax_xla_ops._lowering.portable.unrolling import fused_sum, map_range
from flax_xla_ops._lowering.portable.windows.halo_tiling import HaloTiling
from flax_xla_ops._lowering.portable.windows.phases import sum_over_taps
from flax_xla_ops._lowering.portable.windows.taps import strided_slice, tap_slices

_CHEAP_TO_REPEAT = 9


def _compute_output(x: jax.Array, w: jax.Array, problem: Problem) -> jax.Array:
    tiling = HaloTiling.plan(problem.window_dims, problem.partitioning)
    x, w = materialize(tiling.tile_input(x.astype(problem.dtype))), w.astype(problem.dtype)

    def convolve_input(index: Any) -> jax.Array:
        kernel = lax.dynamic_index_in_dim(w, index, w.ndim - 2, keepdims=False)
        return sum_over_taps(
            lax.mul, kernel, [_select_group_input(x, index, problem)], tiling.window_dims
        )

    if problem.inputs == 1:
        # Left alone, XLA repeats the whole sum in each reader and keeps its padded input.
        y = convolve_input(0)
        return tiling.untile_output(materialize(y) if problem.taps > _CHEAP_TO_REPEAT else y)
    zero = jnp.zeros_like(jax.eval_shape(lambda: convolve_input(0)))
    return tiling.untile_output(
        lax.fori_loop(0, problem.inputs, lambda i, y: y + convolve_input(i), zero)
    )


def _compute_kernel_gradient(x: jax.Array, g: jax.Array, problem: Problem) -> jax.Array:
    """Computes one kernel row at a time: a fused sum along each image row, then a reduction."""
    tiling = HaloTiling.plan(problem.window_dims, problem.partitioning)
    x, g = recompute_after(tiling.all_gather(x), tiling.tile_output(g))
    x, g = materialize(tiling.tile_input(x.astype(problem.dtype))), g.astype(problem.dtype)
    *others, last = tiling.window_dims
    leading, dims = tuple(others), spatial_dims(x, tiling.window_dims)

    def compute_kernel_row(x: jax.Array, index: Any) -> jax.Array:
        rows = tap_slices(index, leading)

        def multiply_column(column: Any) -> jax.Array:
            window = (column * last.stride - last.low, last.window, last.dilation)
            return lax.mul(
                strided_slice(x, dims, [*rows, window]),
                strided_slice(g, dims[-1:], [(column, 1, 1)]),
            )

        # Left alone, XLA 0.10 pulls the products into the reduction and stores each.
        return materialize(fused_sum(multiply_column, last.out)).sum(range(dims[-1]), problem.dtype)

    def compute_input_slice(index: Any) -> jax.Array:
        selected = _select_group_input(x, index, problem)
        return map_range(lambda i: compute_kernel_row(selected, i), tap_count(leading))

    gradient = map_range(compute_input_slice, problem.inputs).reshape(
        problem.inputs, *problem.window, -1
    )
    return jnp.moveaxis(gradient, 0, -2)


def _select_group_input(x: jax.Array, index: Any, problem: Problem) -> jax.Array:
    """Returns, for each output channel, input number ``index`` of its group."""
    if problem.inputs == problem.outputs == 1:
        return x
    grouped = x.reshape(*x.shape[:-1], problem.groups, problem.inputs)
    chosen = strided_slice(grouped, [x.ndim], [(index, 1, 1)])
    repeated = jnp.broadcast_to(chosen, (*chosen.shape[:-1], problem.outputs))
    return lax.collapse(materialize(repeated), x.ndim - 1)


SHIFTED_PRODUCTS = Method("shifted products", _compute_output, _compute_kernel_gradient)

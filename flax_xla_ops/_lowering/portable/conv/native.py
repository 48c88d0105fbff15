"""XLA's own dense convolution, only ever in the forms that it runs fast.

It is always handed channels-last arrays. XLA rewrites other layouts itself, but not
inside a loop, where they run some 40 times slower.
"""

import jax
import jax.numpy as jnp
from jax import lax

from flax_xla_ops._core.windows import WindowDims, channels_last
from flax_xla_ops._lowering.conv.problem import Method, Problem
from flax_xla_ops._lowering.portable.fusion import materialize
from flax_xla_ops._lowering.portable.windows.halo_tiling import pad_or_crop


def _compute_output(x: jax.Array, w: jax.Array, problem: Problem) -> jax.Array:
    return _convolve(x, w, problem.window_dims, problem)


def _compute_kernel_gradient(x: jax.Array, g: jax.Array, problem: Problem) -> jax.Array:
    """Slides the cotangent over the input, with examples and channels swapped."""
    window_dims = tuple(window_dim.swap_outputs_and_taps() for window_dim in problem.window_dims)
    gradient = _convolve(x.swapaxes(0, -1), jnp.moveaxis(g, 0, -2), window_dims, problem)
    return jnp.moveaxis(gradient, 0, -2)


def _convolve(x: jax.Array, w: jax.Array, window_dims: WindowDims, problem: Problem) -> jax.Array:
    fitted = []
    for dim, window_dim in enumerate(window_dims, 1):
        # XLA can read outside its input when the padding crops it, and falls back to a
        # loop 100 times slower when the window or the output is larger than the input.
        crops = window_dim.low < 0 or (window_dim.high < 0 and window_dim.window == 1)
        output_grows = window_dim.out > window_dim.size and not problem.on_a_mesh
        grows = window_dim.input_dilation == 1 and (
            window_dim.window > window_dim.size or output_grows
        )
        if crops or grows:
            rows = window_dim.input_range()
            x, window_dim = materialize(pad_or_crop(x, dim, rows)), window_dim.over_inputs(rows)
        fitted.append(window_dim)
    return lax.conv_general_dilated(
        x,
        w,
        [window_dim.stride for window_dim in fitted],
        [(window_dim.low, window_dim.high) for window_dim in fitted],
        [window_dim.input_dilation for window_dim in fitted],
        [window_dim.dilation for window_dim in fitted],
        channels_last(len(window_dims)),
        precision=lax.Precision.DEFAULT,
        preferred_element_type=problem.dtype,
    )


NATIVE = Method("XLA's convolution", _compute_output, _compute_kernel_gradient)

"""XLA's own dense convolution, only ever in the forms that it runs fast.

It is always handed channels-last arrays. XLA rewrites other layouts itself, but not
inside a loop, where they run some 40 times slower.
"""

import jax
import jax.numpy as jnp
from jax import lax

from flax_xla_ops._core.fusion import delayed, materialize
from flax_xla_ops.ops.conv.problem import Method, Problem, channels_last
from flax_xla_ops.ops.windows.axis import Axes
from flax_xla_ops.ops.windows.frame import select_rows
from flax_xla_ops.ops.windows.phases import Phases, by_phase, interleave


def _output(x: jax.Array, w: jax.Array, problem: Problem) -> jax.Array:
    return _convolve(x, w, problem.axes, problem)


def _output_by_phase(x: jax.Array, w: jax.Array, problem: Problem) -> jax.Array:
    def apply(part: jax.Array, axes: Axes, phases: Phases) -> jax.Array:
        rank = len(axes)
        wide = lax.collapse(jnp.moveaxis(part, -2, rank), rank + 1)
        y = _convolve(x, wide, axes, problem)
        return interleave(y.reshape(*y.shape[:-1], *phases, problem.outputs), phases)

    return by_phase(apply, w, problem.axes, problem.pixel_type(x.shape[:1]))


def _kernel_gradient(x: jax.Array, g: jax.Array, problem: Problem) -> jax.Array:
    """The cotangent slides over the input, with examples and channels swapped."""
    axes = tuple(axis.by_window() for axis in problem.axes)
    x = x if problem.on_a_mesh else delayed(x, g)
    gradient = _convolve(x.swapaxes(0, -1), jnp.moveaxis(g, 0, -2), axes, problem)
    return jnp.moveaxis(gradient, 0, -2)


def _convolve(x: jax.Array, w: jax.Array, axes: Axes, problem: Problem) -> jax.Array:
    fitted = []
    for dim, axis in enumerate(axes, 1):
        # XLA can read outside its input when the padding crops it, and falls back to a
        # loop 100 times slower when the window or the output is larger than the input.
        crops = axis.low < 0 or (axis.high < 0 and axis.window == 1)
        output_grows = axis.out > axis.size and not problem.on_a_mesh
        grows = axis.input_dilation == 1 and (axis.window > axis.size or output_grows)
        if crops or grows:
            rows = axis.inputs_read()
            x, axis = materialize(select_rows(x, dim, rows)), axis.within(rows)
        fitted.append(axis)
    return lax.conv_general_dilated(
        x,
        w,
        [axis.stride for axis in fitted],
        [(axis.low, axis.high) for axis in fitted],
        [axis.input_dilation for axis in fitted],
        [axis.dilation for axis in fitted],
        channels_last(len(axes)),
        precision=lax.Precision.DEFAULT,
        preferred_element_type=problem.dtype,
    )


NATIVE = Method("XLA's convolution", _output, _kernel_gradient)
NATIVE_BY_PHASE = Method("XLA's convolution, phase by phase", _output_by_phase, _kernel_gradient)

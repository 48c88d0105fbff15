"""XLA's own dense convolution, only ever in the forms that it runs fast.

That is two-dimensional, channels last, with no holes in the input. XLA rewrites
other layouts itself, but not inside a loop, where they are some 40 times slower.
"""


import jax
import jax.numpy as jnp
from jax import lax

from flax_xla_ops.ops.conv.problem import Method, Problem, channels_last
from flax_xla_ops.ops.windows.axis import Axes, Axis
from flax_xla_ops.ops.windows.frame import select_rows
from flax_xla_ops.ops.windows.phases import Phases, by_phase, interleave


def _output(x: jax.Array, w: jax.Array, problem: Problem) -> jax.Array:
    def apply(part: jax.Array, axes: Axes, phases: Phases) -> jax.Array:
        rank = len(axes)
        wide = lax.collapse(jnp.moveaxis(part, -2, rank), rank + 1)
        y = _convolve(x, wide, axes, problem)
        return interleave(y.reshape(*y.shape[:-1], *phases, problem.outputs), phases)

    return by_phase(apply, w, problem.axes, problem.pixel_type(x.shape[:1]))


def _kernel_gradient(x: jax.Array, g: jax.Array, problem: Problem) -> jax.Array:
    """The cotangent slides over the input, with examples and channels swapped."""
    axes = tuple(axis.by_window() for axis in problem.axes)
    gradient = _convolve(x.swapaxes(0, -1), jnp.moveaxis(g, 0, -2), axes, problem)
    return jnp.moveaxis(gradient, 0, -2)


def _convolve(x: jax.Array, w: jax.Array, axes: Axes, problem: Problem) -> jax.Array:
    if len(axes) == 1:
        return _convolve(x[:, None], w[None], (Axis(1, 1, 1), *axes), problem)[:, 0]
    padding = []
    for dim, axis in enumerate(axes, 1):
        # XLA's convolution can read outside its input when the padding crops it.
        if axis.low < 0 or (axis.high < 0 and axis.window == 1):
            rows = axis.inputs_read()
            x, axis = select_rows(x, dim, rows), axis.within(rows)
        padding.append((axis.low, axis.high))
    return lax.conv_general_dilated(
        x,
        w,
        [axis.stride for axis in axes],
        padding,
        rhs_dilation=[axis.dilation for axis in axes],
        dimension_numbers=channels_last(len(axes)),
        precision=lax.Precision.DEFAULT,
        preferred_element_type=problem.dtype,
    )


NATIVE = Method("XLA's convolution", _output, _kernel_gradient)

"""Convolution as one matrix product with its windows copied out (im2col).

No two dimensions are merged before XLA has partitioned the product, so it follows
a split of the batch, the rows or the channels.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from flax_xla_ops._core.fusion import materialize
from flax_xla_ops.ops.conv.problem import Method, Problem
from flax_xla_ops.ops.windows.axis import Axes, tap_count
from flax_xla_ops.ops.windows.frame import Frame
from flax_xla_ops.ops.windows.phases import Phases, by_phase, interleave
from flax_xla_ops.ops.windows.taps import patches, tap


def _output(x: jax.Array, w: jax.Array, problem: Problem) -> jax.Array:
    frame = Frame.of(problem.axes, problem.devices)
    x = _framed_by_group(x, frame, problem)
    rank = len(frame.axes)

    def apply(part: jax.Array, axes: Axes, phases: Phases) -> jax.Array:
        windows = _windows(x, axes)
        part = _split_groups(part, problem)
        inside = range(windows.ndim - 1 - rank, windows.ndim)
        summed = (inside, [*range(rank), part.ndim - 3])
        y = _dot(windows, part, summed, (0, part.ndim - 2), problem)
        return interleave(_merge_groups(y), phases)

    pixel = problem.pixel_type(x.shape[1 : -1 - rank])
    return frame.restore(by_phase(apply, w, frame.axes, pixel))


def _kernel_gradient(x: jax.Array, g: jax.Array, problem: Problem) -> jax.Array:
    frame = Frame.of(problem.axes, problem.devices)
    windows = _windows(_framed_by_group(x, frame, problem), frame.axes)
    g = _split_groups(frame.outputs(g), problem)
    pixels = g.ndim - 2
    summed = (range(1, pixels + 1), range(pixels))
    return _merge_groups(_dot(windows, g, summed, (0, pixels), problem))


def _framed_by_group(x: jax.Array, frame: Frame, problem: Problem) -> jax.Array:
    """``[groups, *batch, *spatial, inputs]``."""
    x = jnp.moveaxis(_split_groups(frame.inputs(x), problem), -2, 0)
    return x if problem.taps == 1 else materialize(x)


def _windows(x: jax.Array, axes: Axes) -> jax.Array:
    if tap_count(axes) > 1:
        return patches(x, axes)
    return jnp.expand_dims(tap(x, 0, axes), range(-1 - len(axes), -1))


def _split_groups(x: jax.Array, problem: Problem) -> jax.Array:
    return x.reshape(*x.shape[:-1], problem.groups, x.shape[-1] // problem.groups)


def _merge_groups(y: jax.Array) -> jax.Array:
    return lax.collapse(jnp.moveaxis(y, 0, -2), y.ndim - 2)


def _dot(
    a: jax.Array,
    b: jax.Array,
    summed: tuple[Sequence[int], Sequence[int]],
    group_dims: tuple[int, int],
    problem: Problem,
) -> jax.Array:
    """The product of each group, with the groups first."""
    numbers = (tuple(map(tuple, summed)), ((group_dims[0],), (group_dims[1],)))
    return lax.dot_general(a, b, numbers, lax.Precision.HIGHEST, problem.dtype)


MATRIX_PRODUCT = Method("matrix product", _output, _kernel_gradient)

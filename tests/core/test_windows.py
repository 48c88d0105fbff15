"""Window geometry, against lax and against the definition of a convolution."""

from functools import partial
from itertools import product

import jax
import numpy as np
import pytest
from jax import lax

from flax_xla_ops._core.windows import (
    PADDINGS,
    WindowDim,
    channels_last,
    check_window_fits,
    resolve_padding,
    sliding_dims,
)
from tests.helpers import assert_close, normal

# The arguments of WindowDim.from_padding: size, window, padding, stride, dilation, input_dilation.
GEOMETRIES = {
    "plain": (6, 3, (0, 0), 1, 1, 1),
    "strided": (8, 3, (1, 1), 2, 1, 1),
    "dilated": (7, 3, (4, 1), 1, 2, 1),
    "cropped": (9, 2, (-2, -1), 2, 1, 1),
    "transposed": (4, 3, (2, 1), 1, 1, 2),
    "everything": (6, 3, (3, -1), 2, 3, 4),
}
each_geometry = pytest.mark.parametrize("geometry", GEOMETRIES.values(), ids=GEOMETRIES)


def find_reads(dim):
    """Returns each ``(output, tap, input)``, including the inputs that are padding."""
    reads = []
    for output, tap in product(range(dim.out), range(dim.window)):
        position = output * dim.stride + tap * dim.dilation - dim.low
        if position % dim.input_dilation == 0:
            reads.append((output, tap, position // dim.input_dilation))
    return reads


def convolve_by_definition(x, w, dim):
    assert (len(x), len(w)) == (dim.size, dim.window)
    y = np.zeros(dim.out, x.dtype)
    for output, tap, index in find_reads(dim):
        if 0 <= index < dim.size:
            y[output] += w[tap] * x[index]
    return y


def convolve_by_lax(x, w, padding, stride, dilation, input_dilation):
    operands = x[None, None], w[None, None]
    y = lax.conv_general_dilated(*operands, [stride], [padding], [input_dilation], [dilation])
    return y[0, 0]


@each_geometry
def test_values_and_gradients_match_lax(geometry):
    dim = WindowDim.from_padding(*geometry)
    x, w, g = normal(dim.size), normal(dim.window, seed=1), normal(dim.out, seed=2)

    @jax.jit
    def by_lax(x, w, g):
        y, pull_back = jax.vjp(lambda x, w: convolve_by_lax(x, w, *geometry[2:]), x, w)
        return y, *pull_back(g)

    got = (
        convolve_by_definition(x, w, dim),
        convolve_by_definition(g, w[::-1], dim.transposed()),
        convolve_by_definition(x, g, dim.swap_outputs_and_taps()),
    )
    assert_close(got, by_lax(x, w, g))


@each_geometry
def test_high_is_the_least_padding_that_gives_every_output(geometry):
    dim = WindowDim.from_padding(*geometry)

    def count_outputs(high):
        convolve = partial(convolve_by_lax, normal(dim.size), normal(dim.window), (dim.low, high))
        return jax.eval_shape(lambda: convolve(*geometry[3:])).size

    assert count_outputs(dim.high) == dim.out
    assert count_outputs(dim.high - 1) == dim.out - 1


@each_geometry
def test_input_range_holds_every_read(geometry):
    dim = WindowDim.from_padding(*geometry)
    inputs = dim.input_range()
    reads = [(output, tap, inputs.index(index)) for output, tap, index in find_reads(dim)]
    assert find_reads(dim.over_inputs(inputs)) == reads


@each_geometry
def test_reads_repeat_after_a_period(geometry):
    dim = WindowDim.from_padding(*geometry)
    reads = find_reads(dim)
    moved = [(o + dim.period, tap, i + dim.inputs_per_period) for o, tap, i in reads]
    assert [r for r in moved if r[0] < dim.out] == [r for r in reads if r[0] >= dim.period]


@pytest.mark.parametrize("name", PADDINGS)
def test_resolve_padding_matches_lax(name):
    x, window, strides = normal(7, 8), (4, 3), (1, 2)
    pairs = resolve_padding(name, x.shape, window, strides)
    sum_windows = partial(lax.reduce_window, x, 0.0, lax.add, window, strides)
    assert_close(sum_windows(pairs), sum_windows(name))
    assert {type(amount) for pair in pairs for amount in pair} == {int}


@pytest.mark.parametrize("spatial", ["", "W", "HW", "DHW"])
def test_channels_last_matches_lax(spatial):
    shape = (1,) * (len(spatial) + 2)
    layouts = f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"
    assert channels_last(len(spatial)) == lax.conv_dimension_numbers(shape, shape, layouts)


def test_sliding_dims_skips_those_that_only_copy():
    windows = [(1, (0, 0), 1), (2, (0, 0), 1), (1, (1, -1), 1), (1, (0, 0), 2)]
    assert sliding_dims(tuple(WindowDim.from_padding(4, *w, dilation=1) for w in windows)) == [
        1,
        2,
        3,
    ]


def test_a_window_must_fit_unless_the_input_is_empty():
    check_window_fits("kernel", [3, 0], [4, 4], ((1, 0), (0, 0)))
    with pytest.raises(ValueError, match=r"kernel covers \(5,\) .* only \(4,\)"):
        check_window_fits("kernel", [3], [5], ((1, 0),))

"""Which arrays shifted products store, and which they fuse."""

import jax
from jax import lax

from tests.lowering.portable.conv.helpers import (
    compile_kernel_gradient,
    compile_output,
    compile_portable,
    conv_with,
    count_saved_arrays,
    find_fusions,
    is_fused,
)
from tests.ops.conv.cases import layer


def test_the_input_is_computed_once_and_not_for_each_tap():
    (x, w), geometry = layer((4, 16, 16), (3,), 16, groups=16)

    def conv(x, w):
        return conv_with(geometry)(lax.sin(x), w)

    def kernel_gradient(x, g):
        return jax.linear_transpose(lambda w: conv(x, w), w)(g)

    assert not is_fused(compile_portable(conv, x, w), "sine", "multiply")
    assert not is_fused(compile_portable(kernel_gradient, x, x), "sine", "multiply")


def test_a_long_sum_is_not_repeated_in_its_readers():
    operands, geometry = layer((4, 16, 16, 16), (5, 5), 16, groups=16)
    program = compile_portable(lambda *a: lax.sin(conv_with(geometry)(*a)), *operands)
    assert not is_fused(program, "multiply", "sine")


def test_a_multiplier_repeats_its_input_once_and_not_for_each_tap():
    def count_broadcasts(outputs):
        fusions = find_fusions(compile_output(layer((4, 16, 16, 8), (3, 3), outputs, groups=8)))
        (products,) = (fusion for fusion in fusions if "multiply" in fusion)
        return products.count("broadcast")

    assert count_broadcasts(16) == count_broadcasts(8)


def test_a_kernel_gradient_sums_each_row_before_it_reduces():
    program = compile_kernel_gradient(layer((4, 16, 16, 16), (3, 3), 16, groups=16))
    (products,) = (fusion for fusion in find_fusions(program) if fusion.count("multiply") > 1)
    assert "reduce" not in products


def test_padded_inputs_are_not_saved_for_the_backward_pass():
    assert count_saved_arrays(layer((4, 16, 16, 16), (5, 5), 16, groups=16)) < 1.5

"""Which arrays a matrix product of copied windows stores, and for how long."""

from tests.lowering.portable.conv.helpers import (
    compile_kernel_gradient,
    compile_output,
    count_saved_arrays,
    is_fused,
)
from tests.ops.conv.cases import layer

GROUPED = layer((4, 16, 16, 32), (3, 3), 32, groups=2)


def test_the_input_is_padded_before_its_windows_are_copied():
    assert not is_fused(compile_output(GROUPED), "pad", "broadcast")


def test_windows_are_copied_before_they_are_transposed():
    assert not is_fused(compile_kernel_gradient(GROUPED), "broadcast", "copy")


def test_windows_are_not_saved_for_the_backward_pass():
    assert count_saved_arrays(GROUPED) < 1.5

"""XLA's convolution gets only the forms that it runs fast and safely."""

import re

import pytest
from jax import lax

from flax_xla_ops import ops
from tests.helpers import normal, with_gradients
from tests.lowering.portable.conv.helpers import (
    compile_output,
    compile_portable,
    find_instructions,
)
from tests.ops.conv.cases import NHWC


def test_channels_first_reaches_the_fast_layout_inside_a_loop():
    def looped(x, w):
        return lax.fori_loop(0, 3, lambda _, x: ops.conv_general_dilated(x, w, (1,), "SAME"), x)

    program = compile_portable(with_gradients(looped), normal(1, 32, 256), normal(32, 32, 3))
    lines = find_instructions(program, "convolution")
    assert lines
    assert all(re.search(r"dim_labels=b01?f_01?io->b01?f", line) for line in lines)


@pytest.mark.parametrize(
    ("size", "padding"),
    [(8, (-1, 1)), (2, (1, 1)), (8, (2, 2))],
    ids=["cropped", "window larger than input", "output larger than input"],
)
def test_awkward_padding_is_applied_beforehand(size, padding):
    operands = normal(2, size, size, 4), normal(3, 3, 4, 4)
    program = compile_output((operands, ((1, 1), [padding] * 2, None, None, NHWC)))
    (line,) = find_instructions(program, "convolution")
    assert "pad=" not in line

"""Convolutions that reach each algorithm, and a way to run them."""

import jax

from flax_xla_ops._core.windows import channels_last
from tests.helpers import normal, with_gradients

NHWC = ("NHWC", "HWIO", "NHWC")


def layer(shape, window, outputs, stride=1, groups=1, lhs_dilation=1):
    """Returns the operands and the remaining arguments of a channels-last convolution."""
    rank = len(window)
    padding = [(k // 2, k // 2) for k in window]
    geometry = (
        (stride,) * rank,
        padding,
        (lhs_dilation,) * rank,
        None,
        channels_last(rank),
        groups,
    )
    return (normal(*shape), normal(*window, shape[-1] // groups, outputs)), geometry


def run_conv(conv, operands, geometry, **options):
    """Returns the output and both gradients."""
    return jax.jit(with_gradients(lambda x, w: conv(x, w, *geometry, **options)))(*operands)


# Each is large enough to reach the algorithm named beside it.
ALGORITHMS = {
    "depthwise": ("shifted products", layer((2, 9, 9, 8), (3, 3), 8, groups=8)),
    "large kernel": ("shifted products", layer((2, 12, 12, 4), (13, 13), 4, groups=4)),
    "wide image": ("shifted products", layer((2, 3, 150, 4), (3, 3), 4, 2, groups=4)),
    "long kernel": ("shifted products", layer((2, 200, 4), (67,), 8, groups=4)),
    "narrow groups": ("broadcast products", layer((2, 6, 6, 32), (3, 3), 32, groups=8)),
    "ragged blocks": ("broadcast products", layer((2, 7, 43, 22), (3, 5), 24, groups=2)),
    "strided groups": ("broadcast products", layer((3, 13, 9, 64), (3, 3), 48, 2, groups=2)),
    "many sums": ("broadcast products", layer((30, 3, 3, 768), (3, 3), 768, groups=32)),
    "thin": ("broadcast products", layer((4, 65, 64, 3), (3, 3), 7)),
    "pointwise groups": ("on merged groups", layer((2, 6, 6, 32), (1, 1), 32, groups=8)),
    "wide groups": ("Winograd", layer((8, 16, 16, 96), (3, 3), 96, groups=2)),
    "pointwise": ("matrix product", layer((2, 5, 5, 6), (1, 1), 4, 2)),
    "patches": ("matrix product", layer((2, 9, 9, 16), (2, 2), 4, 2)),
    "narrowing": ("matrix product", layer((2, 5, 5, 12), (1, 1), 4)),
    "transposed patches": ("matrix product", layer((2, 3, 3, 4), (5, 5), 3, lhs_dilation=5)),
    "small map": ("matrix product", layer((2, 2, 2, 32), (3, 3), 32)),
    "winograd": ("Winograd, in chunks", layer((4, 46, 47, 64), (3, 3), 64)),
    "small tiles": ("Winograd", layer((16, 6, 6, 128), (3, 3), 128)),
    "strided": ("Winograd, on blocks", layer((4, 31, 32, 96), (4, 4), 128, 2)),
    "strided 7x7": ("Winograd, on blocks", layer((2, 35, 36, 32), (7, 7), 128, 2)),
    "transposed 4x4": ("Winograd, on blocks", layer((4, 15, 14, 192), (4, 4), 192, lhs_dilation=2)),
    "3-D": ("plane by plane", layer((2, 5, 6, 7, 3), (3, 3, 3), 4, 2)),
    "transposed": ("phase by phase", layer((2, 64, 64, 4), (5, 5), 24, lhs_dilation=2)),
    "transposed 3-D": ("matrix product", layer((2, 3, 4, 3, 4), (3, 3, 3), 3, lhs_dilation=2)),
    "dense": ("XLA's convolution", layer((2, 9, 9, 3), (5, 5), 4)),
}

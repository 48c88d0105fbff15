"""Convolutions that reach each algorithm, and a way to run them."""

from typing import NamedTuple

import jax

from flax_xla_ops._core.windows import channels_last
from tests.helpers import normal, with_gradients

NHWC = ("NHWC", "HWIO", "NHWC")
PATHS = ("kernel", "portable")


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


def describe(array):
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def compile_on(path, function):
    """Returns ``jit(function)``. An exported program takes the portable path on one device."""
    jitted = jax.jit(function)
    if path == "portable":
        return lambda *args: jax.export.export(jitted)(*jax.tree.map(describe, args)).call(*args)
    return jitted


def run_conv(conv, operands, geometry, path="kernel", **options):
    """Returns the output and both gradients."""
    step = with_gradients(lambda x, w: conv(x, w, *geometry, **options))
    return compile_on(path, step)(*operands)


class Case(NamedTuple):
    """The algorithm that each path picks for the output, and the layer."""

    kernel: str
    portable: str
    layer: tuple


SHIFTED, PRODUCT, NATIVE = "shifted products", "matrix product", "XLA's convolution"
SUBPIXELS = ", on subpixels"
MERGED, LOOPED = f"{PRODUCT}, on merged groups", f"{NATIVE}, group by group"

# Each is large enough to reach its algorithms. The kernels' are those for 512-bit vectors.
ALGORITHMS = {
    "depthwise": Case(SHIFTED, SHIFTED, layer((2, 9, 9, 8), (3, 3), 8, groups=8)),
    "large kernel": Case(SHIFTED, SHIFTED, layer((2, 12, 12, 4), (13, 13), 4, groups=4)),
    "wide image": Case(SHIFTED, SHIFTED, layer((2, 3, 150, 4), (3, 3), 4, 2, groups=4)),
    "long kernel": Case(SHIFTED, SHIFTED, layer((2, 200, 4), (67,), 8, groups=4)),
    "narrow groups": Case(SHIFTED, MERGED, layer((2, 6, 6, 32), (3, 3), 32, groups=8)),
    "ragged blocks": Case(PRODUCT, PRODUCT, layer((2, 7, 43, 22), (3, 5), 24, groups=2)),
    "strided groups": Case(PRODUCT, PRODUCT, layer((3, 13, 9, 64), (3, 3), 48, 2, groups=2)),
    "many sums": Case(PRODUCT, PRODUCT, layer((30, 3, 3, 768), (3, 3), 768, groups=32)),
    "long groups": Case(PRODUCT, LOOPED, layer((2, 80, 32), (67,), 32, groups=2)),
    "thin": Case(PRODUCT, NATIVE, layer((4, 65, 64, 3), (3, 3), 7)),
    "pointwise groups": Case(SHIFTED, MERGED, layer((2, 6, 6, 32), (1, 1), 32, groups=8)),
    "wide groups": Case(PRODUCT, PRODUCT, layer((8, 16, 16, 96), (3, 3), 96, groups=2)),
    "pointwise": Case(PRODUCT, PRODUCT, layer((2, 5, 5, 6), (1, 1), 4, 2)),
    "patches": Case("dot products", NATIVE, layer((2, 9, 9, 16), (2, 2), 4, 2)),
    "narrowing": Case(PRODUCT, PRODUCT, layer((2, 5, 5, 12), (1, 1), 4)),
    "transposed patches": Case(
        PRODUCT + SUBPIXELS, NATIVE, layer((2, 3, 3, 4), (5, 5), 3, lhs_dilation=5)
    ),
    "small map": Case(PRODUCT, NATIVE, layer((2, 2, 2, 32), (3, 3), 32)),
    "winograd": Case("Winograd, 6x6 patches", NATIVE, layer((4, 46, 47, 64), (3, 3), 64)),
    "small tiles": Case("Winograd, 4x4 patches", NATIVE, layer((16, 6, 6, 128), (3, 3), 128)),
    "strided": Case(
        "Winograd, 4x4 patches" + SUBPIXELS, NATIVE, layer((4, 31, 32, 96), (4, 4), 128, 2)
    ),
    "strided 7x7": Case(PRODUCT, NATIVE, layer((2, 35, 36, 32), (7, 7), 128, 2)),
    "transposed 4x4": Case(
        "Winograd, 6x6 patches" + SUBPIXELS,
        NATIVE,
        layer((4, 15, 14, 192), (4, 4), 192, lhs_dilation=2),
    ),
    "3-D": Case("dot products", NATIVE, layer((2, 5, 6, 7, 3), (3, 3, 3), 4, 2)),
    "transposed": Case(PRODUCT, NATIVE, layer((2, 64, 64, 4), (5, 5), 24, lhs_dilation=2)),
    "transposed 3-D": Case(PRODUCT, PRODUCT, layer((2, 3, 4, 3, 4), (3, 3, 3), 3, lhs_dilation=2)),
    "dense": Case("dot products", NATIVE, layer((2, 9, 9, 3), (5, 5), 4)),
}

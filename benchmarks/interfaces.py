"""The same two convolutions through each interface, forward and backward. Try ``--eager`` too."""

import random
from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any

import flax.linen
import flax.nnx
import jax
from jax import lax

from benchmarks.functions import normal
from benchmarks.timing import Case, Setting
from flax_xla_ops import accelerate, linen, ops, xla_conv_v2

NHWC = ("NHWC", "HWIO", "NHWC")


def make_cases(setting: Setting) -> Iterator[Case]:
    pick = random.Random(setting.seed).choice
    small, large = (1, 8, 8, 16), (setting.batch or 16, *[pick((28, 40))] * 2, pick((64, 96)))
    for shape in small, large:
        for kind, groups in ("dense", 1), ("depthwise", shape[-1]):
            for name, make in INTERFACES.items():
                workload = partial(_forward_and_backward, make, shape, groups, setting.dtype)
                yield Case(f"{name}, {kind} {shape}", workload)


def _forward_and_backward(
    make: Any, shape: Any, groups: int, dtype: str, library: ModuleType
) -> Any:
    convolve = make(library is not flax.nnx, shape[-1], groups)

    def run(*arrays: jax.Array) -> Any:
        y, pull_back = jax.vjp(convolve, *arrays)
        return y, pull_back(y)

    kernel = (3, 3, shape[-1] // groups, shape[-1])
    return run, (normal(*shape, dtype=dtype), normal(*kernel, dtype=dtype))


def _ops(ours: bool, features: int, groups: int) -> Any:
    options = {"window_strides": (1, 1), "padding": "SAME", "dimension_numbers": NHWC}
    return partial(
        (ops if ours else lax).conv_general_dilated, **options, feature_group_count=groups
    )


def _xla(ours: bool, features: int, groups: int) -> Any:
    if not ours:
        return _ops(False, features, groups)
    numbers = lax.conv_dimension_numbers((1,) * 4, (1,) * 4, NHWC)
    return lambda x, w: xla_conv_v2(
        x, w, (1, 1), [(1, 1)] * 2, (1, 1), (1, 1), groups, numbers, b"", x.dtype
    )


def _accelerated(ours: bool, features: int, groups: int) -> Any:
    return (accelerate if ours else jax.jit)(_ops(False, features, groups))


def _linen(ours: bool, features: int, groups: int) -> Any:
    kind = (linen if ours else flax.linen).Conv
    layer = kind(features, (3, 3), feature_group_count=groups, use_bias=False)
    return lambda x, w: layer.apply({"params": {"kernel": w}}, x)


INTERFACES = {"ops": _ops, "xla_conv_v2": _xla, "accelerate": _accelerated, "Linen": _linen}

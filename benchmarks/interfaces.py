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

from benchmarks.cases import Case, PeerWorkload, Setting
from benchmarks.functions import normal
from benchmarks.layer_configs import Conv
from flax_xla_ops import accelerate, linen, ops, xla_conv_v2

NHWC = ("NHWC", "HWIO", "NHWC")


def make_cases(setting: Setting) -> Iterator[Case]:
    pick = random.Random(setting.seed).choice
    small = (setting.scale, 8, 8, 16)
    large = (setting.choose_batch(16), *[pick((28, 40))] * 2, pick((64, 96)))
    for shape in small, large:
        for kind, groups in ("dense", 1), ("depthwise", shape[-1]):
            for name, make in INTERFACES.items():
                workload = partial(_make_workload, make, shape, groups, setting.dtype)
                yield Case(f"{name}, {kind} {shape}", workload)

    shape = (setting.choose_batch(16), 128, 32, 32)
    build = partial(Conv((3, 3), group_width=1, use_bias=False).build, inputs=shape[1])
    yield Case(
        f"ops, depthwise, channels first {shape}",
        partial(_make_channels_first_workload, shape, setting.dtype),
        PeerWorkload(build, shape, setting.dtype, "gradients", channels_first=True),
    )


def _make_workload(make: Any, shape: Any, groups: int, dtype: str, library: ModuleType) -> Any:
    convolve = make(library is not flax.nnx, shape[-1], groups)
    return _forward_and_backward(convolve, shape, (3, 3, shape[-1] // groups, shape[-1]), dtype)


def _make_channels_first_workload(shape: Any, dtype: str, library: ModuleType) -> Any:
    conv = (lax if library is flax.nnx else ops).conv_general_dilated
    convolve = partial(conv, window_strides=(1, 1), padding="SAME", feature_group_count=shape[1])
    return _forward_and_backward(convolve, shape, (shape[1], 1, 3, 3), dtype)


def _forward_and_backward(convolve: Any, shape: Any, kernel_shape: Any, dtype: str) -> Any:
    def run(*arrays: jax.Array) -> Any:
        y, pull_back = jax.vjp(convolve, *arrays)
        return y, pull_back(y)

    return run, (normal(*shape, dtype=dtype), normal(*kernel_shape, dtype=dtype))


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

"""Single layers, forward and backward, with sizes drawn from a seed."""

import random
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

import jax
from flax import nnx

from benchmarks.timing import Case, Setting
from flax_xla_ops import spmd

MakeLayer = Callable[[ModuleType, int, str], Any]
"""Given a library, the input's features and a dtype, returns a layer."""


def conv(
    window: tuple[int, ...],
    stride: int = 1,
    *,
    outputs: Callable[[int], int] = lambda inputs: inputs,
    group_width: int | None = None,
    transposed: bool = False,
    **options: Any,
) -> MakeLayer:
    def make(nn: ModuleType, inputs: int, dtype: str) -> Any:
        groups = {"feature_group_count": inputs // group_width} if group_width else {}
        kind = nn.ConvTranspose if transposed else nn.Conv
        return kind(
            inputs,
            outputs(inputs),
            window,
            stride,
            dtype=dtype,
            rngs=nnx.Rngs(0),
            **groups,
            **options,
        )

    return make


def pool(name: str, window: int, stride: int, padding: str = "VALID") -> MakeLayer:
    def make(nn: ModuleType, *_: Any) -> Any:
        sizes = {"window_shape": (window, window), "strides": (stride, stride)}
        return nn.Sequential(partial(getattr(nn, name), padding=padding, **sizes))

    return make


def draw_layers(seed: int) -> Iterator[tuple[str, tuple[int, ...], MakeLayer]]:
    pick = random.Random(seed).choice

    def image(sides: tuple[int, ...], features: tuple[int, ...]) -> tuple[int, ...]:
        side = pick(sides)
        return (pick((8, 12, 16)), side, side, pick(features))

    large = partial(image, (40, 48, 56), (32, 64, 96))
    medium = partial(image, (20, 24, 28), (64, 96, 128))
    small = partial(image, (8, 12, 14), (192, 256, 384))
    colour = partial(image, (96, 112, 128), (3,))
    volume = (4, *[pick((12, 16, 20))] * 3, pick((16, 24)))
    sequence = (pick((4, 8)), pick((1000, 2048)), pick((64, 128)))

    def doubled(inputs: int) -> int:
        return 2 * inputs

    yield "depthwise 3x3", large(), conv((3, 3), group_width=1)
    yield "depthwise 3x3/2", large(), conv((3, 3), 2, group_width=1)
    yield "depthwise 5x5, dilated", medium(), conv((5, 5), group_width=1, kernel_dilation=2)
    yield "depthwise 3x3, doubling", medium(), conv((3, 3), group_width=1, outputs=doubled)
    yield "depthwise 7x7", medium(), conv((7, 7), group_width=1)
    yield "depthwise 31x31", (4, 32, 32, 32), conv((31, 31), group_width=1)
    yield "depthwise 3x3, wide", (4, 16, pick((640, 1000)), 32), conv((3, 3), group_width=1)
    yield "depthwise 1-D, causal", sequence, conv((4,), group_width=1, padding="CAUSAL")
    yield "grouped 3x3, 4 wide", medium(), conv((3, 3), group_width=4)
    yield "grouped 3x3/2, 16 wide", small(), conv((3, 3), 2, group_width=16)
    yield "transposed 4x4/2", medium(), conv((4, 4), 2, transposed=True)
    yield "transposed 2x2/2", medium(), conv((2, 2), 2, transposed=True)
    yield "pointwise", medium(), conv((1, 1), outputs=doubled)
    yield "dense 3x3", large(), conv((3, 3))
    yield "dense 3x3, small map", small(), conv((3, 3))
    yield "dense 3x3/2", medium(), conv((3, 3), 2, outputs=doubled)
    yield "dense 5x5", image((20, 24, 28), (16, 32)), conv((5, 5))
    yield "dense 7x7/2 stem", colour(), conv((7, 7), 2, outputs=lambda _: 64)
    yield "dense 1-D", sequence, conv((5,))
    yield "dense 3-D", volume, conv((3, 3, 3), outputs=doubled)
    yield "max pool 2x2/2", large(), pool("max_pool", 2, 2)
    yield "max pool 3x3/2", large(), pool("max_pool", 3, 2, "SAME")
    yield "max pool 13x13", medium(), pool("max_pool", 13, 1, "SAME")
    yield "avg pool 2x2/2", large(), pool("avg_pool", 2, 2)
    yield "avg pool 3x3", large(), pool("avg_pool", 3, 1, "SAME")
    yield "avg pool, global", (16, 14, 14, 512), pool("avg_pool", 14, 1)
    yield "batch norm", large(), lambda nn, n, dtype: nn.BatchNorm(n, dtype=dtype, rngs=nnx.Rngs(0))


def make_cases(setting: Setting, *, backward: bool) -> Iterator[Case]:
    for name, (batch, *rest), make in draw_layers(setting.seed):
        given = make, (setting.batch or batch, *rest), setting.dtype, backward
        yield Case(
            f"{name} {given[1]}",
            partial(_make_jax_workload, *given),
            partial(_make_pytorch_workload, *given),
        )


def _make_pytorch_workload(
    make: MakeLayer, shape: Any, dtype: str, backward: bool, pytorch: Any, wrap: Any
) -> Any:
    run = pytorch.forward_and_backward if backward else pytorch.inference
    x = pytorch.images(shape).to(getattr(pytorch.torch, dtype))
    return run(make(pytorch, shape[-1], dtype), x, dtype, wrap)


def _make_jax_workload(
    make: MakeLayer, shape: Any, dtype: str, backward: bool, library: ModuleType
) -> Any:
    layer = make(library, shape[-1], dtype)
    (layer.train if backward else layer.eval)()
    graph, params, rest = nnx.split(layer, nnx.Param, ...)

    def forward(params: Any, x: jax.Array) -> jax.Array:
        return nnx.merge(graph, params, rest, copy=True)(x)

    def forward_and_backward(params: Any, x: jax.Array) -> Any:
        y, pull_back = jax.vjp(forward, params, x)
        return y, pull_back(y)

    x = spmd.shard(jax.random.normal(jax.random.key(0), shape, dtype), jax.P("data"))
    return forward_and_backward if backward else forward, (params, x)

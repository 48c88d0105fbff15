"""Single layers, forward and backward, with sizes drawn from a seed."""

import random
from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any

import jax
from flax import nnx

from benchmarks.cases import Case, PeerWorkload, Setting
from benchmarks.layer_configs import BatchNorm, Conv, LayerConfig, Pool
from flax_xla_ops import spmd


def draw_layers(seed: int) -> Iterator[tuple[str, tuple[int, ...], LayerConfig]]:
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

    yield "depthwise 3x3", large(), Conv((3, 3), group_width=1)
    yield "depthwise 3x3/2", large(), Conv((3, 3), 2, group_width=1)
    yield "depthwise 5x5, dilated", medium(), Conv((5, 5), group_width=1, kernel_dilation=2)
    yield "depthwise 3x3, doubling", medium(), Conv((3, 3), group_width=1, multiplier=2)
    yield "depthwise 7x7", medium(), Conv((7, 7), group_width=1)
    yield "depthwise 31x31", (4, 32, 32, 32), Conv((31, 31), group_width=1)
    yield "depthwise 3x3, wide", (4, 16, pick((640, 1000)), 32), Conv((3, 3), group_width=1)
    yield "depthwise 1-D, causal", sequence, Conv((4,), group_width=1, padding="CAUSAL")
    yield "grouped 3x3, 4 wide", medium(), Conv((3, 3), group_width=4)
    yield "grouped 3x3/2, 16 wide", small(), Conv((3, 3), 2, group_width=16)
    yield "transposed 4x4/2", medium(), Conv((4, 4), 2, transposed=True)
    yield "transposed 2x2/2", medium(), Conv((2, 2), 2, transposed=True)
    yield "pointwise", medium(), Conv((1, 1), multiplier=2)
    yield "dense 3x3", large(), Conv((3, 3))
    yield "dense 3x3, small map", small(), Conv((3, 3))
    yield "dense 3x3/2", medium(), Conv((3, 3), 2, multiplier=2)
    yield "dense 5x5", image((20, 24, 28), (16, 32)), Conv((5, 5))
    yield "dense 7x7/2 stem", colour(), Conv((7, 7), 2, outputs=64)
    yield "dense 1-D", sequence, Conv((5,))
    yield "dense 3-D", volume, Conv((3, 3, 3), multiplier=2)
    yield "max pool 2x2/2", large(), Pool("max_pool", 2, 2)
    yield "max pool 3x3/2", large(), Pool("max_pool", 3, 2, "SAME")
    yield "max pool 13x13", medium(), Pool("max_pool", 13, 1, "SAME")
    yield "avg pool 2x2/2", large(), Pool("avg_pool", 2, 2)
    yield "avg pool 3x3", large(), Pool("avg_pool", 3, 1, "SAME")
    yield "avg pool, global", (16, 14, 14, 512), Pool("avg_pool", 14, 1)
    yield "batch norm", large(), BatchNorm()

    # Few channels on one side. New rows go last, so that a seed keeps its earlier draws.
    to_one_channel = partial(Conv, outputs=1, transposed=True)
    yield "transposed 1-D 1024/256, to 1 channel", (1, 224, 1026), to_one_channel((1024,), 256)
    yield (
        "transposed 28x28x1, to 1 channel",
        (200, 1, 1, 1, 50),
        to_one_channel((28, 28, 1), padding="VALID"),
    )
    yield "dense 15x15, 1 channel", (4, 512, 512, 1), Conv((15, 15))
    yield "dense 3x3, to 3 channels", image((96, 112, 128), (64,)), Conv((3, 3), outputs=3)


def make_cases(setting: Setting, *, backward: bool) -> Iterator[Case]:
    mode = "gradients" if backward else "inference"
    for name, (batch, *rest), config in draw_layers(setting.seed):
        shape = (setting.choose_batch(batch), *rest)
        yield Case(
            f"{name} {shape}",
            partial(_make_jax_workload, config, shape, setting.dtype, backward),
            PeerWorkload(partial(config.build, inputs=shape[-1]), shape, setting.dtype, mode),
        )


def _make_jax_workload(
    config: LayerConfig, shape: Any, dtype: str, backward: bool, library: ModuleType
) -> Any:
    layer = config.build(library, shape[-1], dtype=dtype, rngs=nnx.Rngs(0))
    (layer.train if backward else layer.eval)()
    graph, params, rest = nnx.split(layer, nnx.Param, ...)

    def forward(params: Any, x: jax.Array) -> jax.Array:
        return nnx.merge(graph, params, rest, copy=True)(x)

    def forward_and_backward(params: Any, x: jax.Array) -> Any:
        y, pull_back = jax.vjp(forward, params, x)
        return y, pull_back(y)

    x = spmd.shard(jax.random.normal(jax.random.key(0), shape, dtype), jax.P("data"))
    return forward_and_backward if backward else forward, (params, x)

"""ConvNeXt, which XLA partitions from annotations alone."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from flax_xla_ops import nnx
from flax_xla_ops._core.arguments import parse_int
from flax_xla_ops.models._blocks import ExampleDropout, average_pixels, check_stages
from flax_xla_ops.models._partitioning import (
    DATA,
    FSDP,
    MODEL,
    all_gather_params,
    select_mesh,
    shard_batch,
)


class ConvNeXtBlock(nnx.Module):
    """A depthwise 7x7 convolution mixes the pixels, and an MLP the features."""

    def __init__(self, width: int, gain: float, *, layers: ModuleType, **shared: Any) -> None:
        self.branch = nnx.Sequential(
            layers.Conv(width, width, (7, 7), feature_group_count=width, **shared),
            layers.LayerNorm(width, **shared),
            layers.Linear(width, 4 * width, **shared),
            layers.gelu,
            layers.Linear(4 * width, width, **shared),
        )
        self.scale = nnx.Param(jnp.full(width, gain, jnp.float32))

    def __call__(self, x: jax.Array) -> jax.Array:
        return x + self.scale[...].astype(x.dtype) * self.branch(x)


class ConvNeXt(nnx.Module):
    """Classifies ``[batch, height, width, channels]``. The defaults suit 28 to 32 pixels.

    Args:
        channels: The images' channels.
        classes: How many logits to return.
        patch: The side of the patches that the stem cuts. ImageNet's models have 4.
        widths: Each stage's features. Every stage but the first halves the image.
        depths: Each stage's number of blocks.
        layer_scale: Each block's initial gain. Deep models start at 1e-6.
        dropout: The share of the pooled features that training drops.
        dtype: What the blocks compute in. Parameters and logits are float32.
        layers: Where layers come from: our ``nnx``, or ``flax.nnx``.
        rngs: Draws the initial parameters and the dropout masks.
    """

    mesh_axes: tuple[str, ...] = (DATA, FSDP, MODEL)

    def __init__(
        self,
        channels: int,
        classes: int,
        *,
        patch: int = 2,
        widths: Sequence[int] = (32, 64),
        depths: Sequence[int] = (2, 2),
        layer_scale: float = 1.0,
        dropout: float = 0.0,
        dtype: DTypeLike | None = None,
        layers: ModuleType = nnx,
        rngs: nnx.Rngs,
    ) -> None:
        parse_int("patch", patch)
        check_stages(widths=widths, depths=depths)
        shared = {"dtype": dtype, "rngs": rngs}
        steps = [
            layers.Conv(channels, widths[0], (patch, patch), patch, **shared),
            layers.LayerNorm(widths[0], **shared),
        ]
        for stage, (width, depth) in enumerate(zip(widths, depths, strict=True)):
            if stage:
                steps.append(layers.LayerNorm(widths[stage - 1], **shared))
                steps.append(layers.Conv(widths[stage - 1], width, (2, 2), 2, **shared))
            for _ in range(depth):
                steps.append(ConvNeXtBlock(width, layer_scale, layers=layers, **shared))
        self.body = nnx.Sequential(*steps, average_pixels, layers.LayerNorm(width, rngs=rngs))
        self.head = layers.Linear(width, classes, rngs=rngs)
        self.dropout = ExampleDropout(dropout, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        select_mesh(self)
        body, head = all_gather_params(self.body), all_gather_params(self.head)
        return head(self.dropout(body(shard_batch(images))))

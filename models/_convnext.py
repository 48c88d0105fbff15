"""ConvNeXt, which XLA partitions from annotations alone."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from flax_xla_ops import nnx
from flax_xla_ops._core.arguments import parse_int
from flax_xla_ops.models._blocks import ExampleDropout, check_stages, global_average_pool
from flax_xla_ops.models._partitioning import (
    DATA,
    FSDP,
    MODEL,
    all_gather_params,
    get_mesh_for,
    shard_batch,
)


class ConvNeXtBlock(nnx.Module):
    """Mixes the pixels with a depthwise 7x7 convolution, then the features with an MLP."""

    def __init__(
        self, width: int, layer_scale: float, *, layers: ModuleType, **options: Any
    ) -> None:
        self.branch = nnx.Sequential(
            layers.Conv(width, width, (7, 7), feature_group_count=width, **options),
            layers.LayerNorm(width, **options),
            layers.Linear(width, 4 * width, **options),
            layers.gelu,
            layers.Linear(4 * width, width, **options),
        )
        self.scale = nnx.Param(jnp.full(width, layer_scale, jnp.float32))

    def __call__(self, x: jax.Array) -> jax.Array:
        return x + self.scale[...].astype(x.dtype) * self.branch(x)


class ConvNeXt(nnx.Module):
    """Classifies images with a ConvNeXt. The defaults suit 28 to 32 pixels.

    Args:
        channels: The number of channels in the images.
        classes: The number of logits for each image.
        patch: The side of the stem's patches, in pixels. ImageNet models use 4.
        widths: The number of features in each stage. Every stage but the first halves the image.
        depths: The number of blocks in each stage.
        layer_scale: The initial scale of each block's residual branch. Deep models start at 1e-6.
        dropout: The fraction of the pooled features that training drops.
        dtype: The dtype that the blocks compute in. Parameters and logits are float32.
        layers: The module that supplies the layers: our ``nnx``, or ``flax.nnx``.
        rngs: Draws the initial parameters and the dropout masks.

    Examples:
        >>> from flax_xla_ops.models import ConvNeXt
        >>> model = nnx.eval_shape(lambda: ConvNeXt(1, 10, rngs=nnx.Rngs(0)))
        >>> nnx.eval_shape(ConvNeXt.__call__, model, jnp.ones((2, 28, 28, 1))).shape
        (2, 10)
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
        options = {"dtype": dtype, "rngs": rngs}
        body = [
            layers.Conv(channels, widths[0], (patch, patch), patch, **options),
            layers.LayerNorm(widths[0], **options),
        ]
        for stage, (width, depth) in enumerate(zip(widths, depths, strict=True)):
            if stage:
                body.append(layers.LayerNorm(widths[stage - 1], **options))
                body.append(layers.Conv(widths[stage - 1], width, (2, 2), 2, **options))
            for _ in range(depth):
                body.append(ConvNeXtBlock(width, layer_scale, layers=layers, **options))
        self.body = nnx.Sequential(*body, global_average_pool, layers.LayerNorm(width, rngs=rngs))
        self.head = layers.Linear(width, classes, rngs=rngs)
        self.dropout = ExampleDropout(dropout, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        """Maps ``[batch, height, width, channels]`` to float32 logits, ``[batch, classes]``."""
        get_mesh_for(self)  # raises if the mesh does not suit this model
        body, head = all_gather_params(self.body), all_gather_params(self.head)
        return head(self.dropout(body(shard_batch(images))))

"""A U-Net whose images are split by height, with a halo exchange between the devices."""

from collections.abc import Sequence
from itertools import pairwise
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from flax_xla_ops import nnx, spmd
from flax_xla_ops.models._blocks import ConvNormRelu, ExampleDropout, check_stages
from flax_xla_ops.models._partitioning import (
    DATA,
    FSDP,
    HEIGHT,
    MODEL,
    batch_axes,
    get_mesh_for,
    mesh_axis_size,
    nontrivial_axes,
    shard_batch,
)


class HaloConv(ConvNormRelu):
    """Applies a 3x3 ``ConvNormRelu``. On a shard, it first fetches a row from each neighbour."""

    def __init__(self, in_features: int, out_features: int, **options: Any) -> None:
        super().__init__(in_features, out_features, 3, padding=((0, 0), (1, 1)), **options)

    def __call__(self, x: jax.Array) -> jax.Array:
        if HEIGHT in jax.sharding.get_abstract_mesh().manual_axes:
            return super().__call__(spmd.halo_exchange(x, HEIGHT, 1, axis=1))
        return super().__call__(jnp.pad(x, ((0, 0), (1, 1), (0, 0), (0, 0))))


class Level(nnx.Module):
    """Encodes and decodes at one resolution, around all the coarser levels."""

    def __init__(
        self, in_features: int, widths: Sequence[int], *, layers: ModuleType, **options: Any
    ) -> None:
        def make_convs(*features: int) -> nnx.Sequential:
            return nnx.Sequential(
                *(HaloConv(*pair, layers=layers, **options) for pair in pairwise(features))
            )

        width, *coarser = widths
        self.encode = make_convs(in_features, width, width)
        self.below = Level(width, coarser, layers=layers, **options) if coarser else None
        if coarser:
            # These 2x2 windows at stride 2 never cross a shard's edge, and so need no halo.
            self.max_pool = layers.max_pool
            self.upsample = layers.ConvTranspose(coarser[0], width, (2, 2), (2, 2), **options)
            self.decode = make_convs(2 * width, width, width)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.encode(x)
        if self.below is None:
            return x
        coarse = self.below(self.max_pool(x, (2, 2), (2, 2)))
        return self.decode(jnp.concatenate([x, self.upsample(coarse)], axis=-1))


class UNet(nnx.Module):
    """Segments images of any size with a U-Net.

    Args:
        channels: The number of channels in the images.
        classes: The number of logits for each pixel.
        widths: The number of features at each level. Every level but the first halves the image.
        dropout: The fraction of the last features that training drops.
        dtype: The dtype that the levels compute in. Parameters and logits are float32.
        layers: The module that supplies the layers: our ``nnx``, or ``flax.nnx``.
        rngs: Draws the initial parameters and the dropout masks.

    Examples:
        >>> from flax_xla_ops.models import UNet
        >>> model = nnx.eval_shape(lambda: UNet(1, 3, rngs=nnx.Rngs(0)))
        >>> nnx.eval_shape(UNet.__call__, model, jnp.ones((2, 30, 28, 1))).shape
        (2, 30, 28, 3)
    """

    mesh_axes: tuple[str, ...] = (DATA, FSDP, MODEL, HEIGHT)

    def __init__(
        self,
        channels: int,
        classes: int,
        *,
        widths: Sequence[int] = (8, 16, 32),
        dropout: float = 0.0,
        dtype: DTypeLike | None = None,
        layers: ModuleType = nnx,
        rngs: nnx.Rngs,
    ) -> None:
        check_stages(widths=widths)
        self.shrinkage = 2 ** (len(widths) - 1)
        self.body = Level(channels, widths, dtype=dtype, layers=layers, rngs=rngs)
        self.head = layers.Linear(widths[0], classes, rngs=rngs)
        self.dropout = ExampleDropout(dropout, rngs=rngs)
        self.uses_shards = layers is nnx  # stock BatchNorm would be wrong on shards

    def __call__(self, images: jax.Array) -> jax.Array:
        """Maps ``[batch, height, width, channels]`` to ``classes`` float32 logits per pixel."""
        mesh = get_mesh_for(self)
        _, rows, columns, _ = images.shape
        padding = [(0, -size % self.shrinkage) for size in (rows, columns)]
        x = jnp.pad(images, [(0, 0), *padding, (0, 0)], mode="edge")
        coarsest, devices = x.shape[1] // self.shrinkage, mesh_axis_size(mesh, HEIGHT)
        if coarsest % devices:
            raise ValueError(
                f"The images' {rows} rows shrink to {coarsest}, which {HEIGHT}={devices} devices "
                f"cannot share evenly. Resize them to a multiple of {devices * self.shrinkage}."
            )
        if self.uses_shards and nontrivial_axes(mesh, HEIGHT):
            spec, axes = jax.P(batch_axes(mesh) or None, HEIGHT), (*batch_axes(mesh), HEIGHT)
            x = nnx.PerShard(self.body, spec, spec, axis_names=axes)(x)
        else:
            x = self.body(shard_batch(x, HEIGHT))
        return self.head(self.dropout(x[:, :rows, :columns]))

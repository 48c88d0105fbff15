"""A U-Net whose images are split by height, with halos passed between the devices."""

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
    mesh_axis_size,
    select_mesh,
    shard_batch,
    sharded_axes,
)


class HaloConv(ConvNormRelu):
    """A 3x3 unit that, on a band of an image, first fetches a row from each neighbour."""

    def __init__(self, inputs: int, outputs: int, **shared: Any) -> None:
        super().__init__(inputs, outputs, 3, padding=((0, 0), (1, 1)), **shared)

    def __call__(self, x: jax.Array) -> jax.Array:
        if HEIGHT in jax.sharding.get_abstract_mesh().manual_axes:
            return super().__call__(spmd.halo_exchange(x, HEIGHT, 1, axis=1))
        return super().__call__(jnp.pad(x, ((0, 0), (1, 1), (0, 0), (0, 0))))


class Level(nnx.Module):
    """One resolution of the U, around all the coarser ones."""

    def __init__(
        self, inputs: int, widths: Sequence[int], *, layers: ModuleType, **shared: Any
    ) -> None:
        def units(*sizes: int) -> nnx.Sequential:
            return nnx.Sequential(
                *(HaloConv(*io, layers=layers, **shared) for io in pairwise(sizes))
            )

        width, *coarser = widths
        self.encode = units(inputs, width, width)
        self.below = Level(width, coarser, layers=layers, **shared) if coarser else None
        if coarser:
            # These 2x2 windows at stride 2 never cross a band's edge, and so need no halo.
            self.max_pool = layers.max_pool
            self.upsample = layers.ConvTranspose(coarser[0], width, (2, 2), (2, 2), **shared)
            self.decode = units(2 * width, width, width)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.encode(x)
        if self.below is None:
            return x
        coarse = self.below(self.max_pool(x, (2, 2), (2, 2)))
        return self.decode(jnp.concatenate([x, self.upsample(coarse)], axis=-1))


class UNet(nnx.Module):
    """Gives logits for each pixel of ``[batch, height, width, channels]``, of any size.

    Args:
        channels: The images' channels.
        classes: How many logits each pixel has.
        widths: Each level's features. Every level but the first halves the image.
        dropout: The share of the last features that training drops.
        dtype: What the levels compute in. Parameters and logits are float32.
        layers: Where layers come from: our ``nnx``, or ``flax.nnx``.
        rngs: Draws the initial parameters and the dropout masks.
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
        self.by_hand = layers is nnx  # stock BatchNorm would be wrong on shards

    def __call__(self, images: jax.Array) -> jax.Array:
        mesh, (_, rows, columns, _) = select_mesh(self), images.shape
        extra = [(0, -size % self.shrinkage) for size in (rows, columns)]
        x = jnp.pad(images, [(0, 0), *extra, (0, 0)], mode="edge")
        if (coarsest := x.shape[1] // self.shrinkage) % (devices := mesh_axis_size(mesh, HEIGHT)):
            raise ValueError(
                f"The images' {rows} rows shrink to {coarsest}, which {HEIGHT}={devices} devices "
                f"cannot share evenly. Resize them to a multiple of {devices * self.shrinkage}."
            )
        if self.by_hand and sharded_axes(mesh, HEIGHT):
            bands, axes = jax.P(batch_axes(mesh) or None, HEIGHT), (*batch_axes(mesh), HEIGHT)
            x = nnx.PerShard(self.body, bands, bands, axis_names=axes)(x)
        else:
            x = self.body(shard_batch(x, HEIGHT))
        return self.head(self.dropout(x[:, :rows, :columns]))

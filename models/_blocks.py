"""Blocks that the sample models share."""

from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from flax_xla_ops import nnx


class ConvNorm(nnx.Module):
    """A square convolution and batch normalisation."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int,
        *,
        stride: int = 1,
        groups: int = 1,
        padding: Any = "SAME",
        dtype: DTypeLike | None = None,
        layers: ModuleType = nnx,
        rngs: nnx.Rngs,
    ) -> None:
        self.conv = layers.Conv(
            inputs,
            outputs,
            (size, size),
            stride,
            padding=padding,
            feature_group_count=groups,
            use_bias=False,
            dtype=dtype,
            rngs=rngs,
        )
        # Flax's default of 0.99 would leave the statistics of a short run stale.
        self.norm = layers.BatchNorm(outputs, momentum=0.9, dtype=dtype, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.norm(self.conv(x))


class ConvNormRelu(ConvNorm):
    """``ConvNorm``, then ReLU."""

    def __call__(self, x: jax.Array) -> jax.Array:
        return nnx.relu(super().__call__(x))


def average_pixels(x: jax.Array) -> jax.Array:
    """From ``[batch, height, width, features]`` to float32 ``[batch, features]``."""
    return x.mean(axis=(1, 2), dtype=jnp.float32)


class ExampleDropout(nnx.Module):
    """Dropout that keys each example's mask by its place in the whole batch.

    So a run is the same on every mesh, in per-shard code and pipelines too.
    """

    def __init__(self, rate: float, *, rngs: nnx.Rngs) -> None:
        if not 0 <= rate < 1:
            raise ValueError(f"The dropout rate is {rate}. Pass at least 0, and less than 1.")
        self.rate, self.deterministic = rate, False
        self.rngs = rngs.dropout.fork()

    @property
    def is_on(self) -> bool:
        return self.rate > 0 and not self.deterministic

    def __call__(self, x: jax.Array, places: jax.Array | None = None) -> jax.Array:
        """If ``x`` is part of a batch, ``places`` says where its examples stand in that."""
        if not self.is_on:
            return x
        key = self.rngs()

        def kept(place: jax.Array) -> jax.Array:
            return jax.random.bernoulli(jax.random.fold_in(key, place), 1 - self.rate, x.shape[1:])

        masks = jax.vmap(kept)(jnp.arange(len(x)) if places is None else places)
        return jnp.where(masks, x / (1 - self.rate), 0)

    def set_view(self, deterministic: bool | None = None) -> None:
        """For ``nnx.view``."""
        if deterministic is not None:
            self.deterministic = deterministic


def check_stages(**options: Any) -> None:
    """Checks options that each hold one positive number for each of a network's stages."""
    lengths = {len(values) for values in options.values()}
    if len(lengths) > 1 or any(min(values, default=0) < 1 for values in options.values()):
        given = " and ".join(f"{name} is {values}" for name, values in options.items())
        raise ValueError(f"{given}. Pass one positive number for each stage.")

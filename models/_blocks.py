"""Blocks that the sample models share."""

from collections.abc import Sequence
from types import ModuleType

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from flax_xla_ops import nnx


class ConvNorm(nnx.Module):
    """Applies a convolution with a square kernel, then batch normalisation."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int,
        *,
        stride: int = 1,
        groups: int = 1,
        padding: str | int | Sequence[tuple[int, int]] = "SAME",
        dtype: DTypeLike | None = None,
        layers: ModuleType = nnx,
        rngs: nnx.Rngs,
    ) -> None:
        self.conv = layers.Conv(
            in_features,
            out_features,
            (kernel_size, kernel_size),
            stride,
            padding=padding,
            feature_group_count=groups,
            use_bias=False,
            dtype=dtype,
            rngs=rngs,
        )
        # Flax's default of 0.99 would leave the statistics of a short run stale.
        self.norm = layers.BatchNorm(out_features, momentum=0.9, dtype=dtype, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.norm(self.conv(x))


class ConvNormRelu(ConvNorm):
    """Applies ``ConvNorm``, then ReLU."""

    def __call__(self, x: jax.Array) -> jax.Array:
        return nnx.relu(super().__call__(x))


def global_average_pool(x: jax.Array) -> jax.Array:
    """Averages ``[batch, height, width, features]`` to a float32 ``[batch, features]``."""
    return x.mean(axis=(1, 2), dtype=jnp.float32)


class ExampleDropout(nnx.Module):
    """Applies dropout, and derives each example's mask from its index in the full batch.

    A run is therefore the same on every mesh, even in per-shard code and pipelines.
    """

    def __init__(self, rate: float, *, rngs: nnx.Rngs) -> None:
        if not 0 <= rate < 1:
            raise ValueError(f"The dropout rate is {rate}. Pass at least 0, and less than 1.")
        self.rate, self.deterministic = rate, False
        self.rngs = rngs.dropout.fork()

    @property
    def is_on(self) -> bool:
        return self.rate > 0 and not self.deterministic

    def __call__(self, x: jax.Array, indices: jax.Array | None = None) -> jax.Array:
        """Returns ``x`` after dropout. For part of a batch, pass its examples' ``indices``."""
        if not self.is_on:
            return x
        key = self.rngs()

        def draw_mask(index: jax.Array) -> jax.Array:
            return jax.random.bernoulli(jax.random.fold_in(key, index), 1 - self.rate, x.shape[1:])

        masks = jax.vmap(draw_mask)(jnp.arange(len(x)) if indices is None else indices)
        return jnp.where(masks, x / (1 - self.rate), 0)

    def set_view(self, deterministic: bool | None = None) -> None:
        """Turns dropout off or on. ``nnx.view`` calls this."""
        if deterministic is not None:
            self.deterministic = deterministic


def check_stages(**options: Sequence[int]) -> None:
    """Raises unless every option holds one positive number for each stage of the network."""
    lengths = {len(values) for values in options.values()}
    if len(lengths) > 1 or any(min(values, default=0) < 1 for values in options.values()):
        given = " and ".join(f"{name} is {values}" for name, values in options.items())
        raise ValueError(f"{given}. Pass one positive number for each stage.")

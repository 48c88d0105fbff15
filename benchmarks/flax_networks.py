"""Builds the networks from stock Flax's layers or ours."""

from typing import Any

import jax
from flax import nnx

from benchmarks.networks import Layer, Network


class Residual(nnx.Module):
    def __init__(self, body: Layer, shortcut: Layer | None) -> None:
        self.body, self.shortcut = body, shortcut

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.body(x) + (x if self.shortcut is None else self.shortcut(x))


class PatchedLibrary:
    """A library of layers, with some added or replaced."""

    def __init__(self, library: Any, **layers: Any) -> None:
        self._library = library
        vars(self).update(layers)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._library, name)


def average_pixels(x: jax.Array) -> jax.Array:
    return x.mean((1, 2))


def build_network(network: Network, library: Any, dtype: str | None = None) -> nnx.Module:
    layers = PatchedLibrary(library, Residual=Residual, average_pixels=average_pixels)
    return network.build(layers, dtype=dtype, rngs=nnx.Rngs(0))

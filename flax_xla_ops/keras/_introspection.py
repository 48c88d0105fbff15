"""Answers questions about layers and traces for which Keras has no public function."""

from collections.abc import Iterator
from typing import Any

import jax
import keras

from flax_xla_ops._core.types import PyTree


def get_sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """Returns the layers that ``layer`` holds directly. Keras lists them only for models."""
    if isinstance(layer, keras.Model):
        return list(layer.layers)
    return list({id(sublayer): sublayer for sublayer in _find_layers(vars(layer))}.values())


def flatten_layers(root: keras.Layer) -> list[keras.Layer]:
    """Returns ``root`` and every layer nested in it, depth first and once each."""
    visited, stack = {}, [root]
    while stack:
        if id(layer := stack.pop()) not in visited:
            visited[id(layer)] = layer
            stack += reversed(get_sublayers(layer))
    return list(visited.values())


def is_builtin(operation: keras.Operation) -> bool:
    """Returns whether Keras itself defines the class of ``operation``."""
    return type(operation).__module__.startswith("keras.")


def is_inferring_shapes(inputs: PyTree) -> bool:
    """Returns whether Keras is tracing ``inputs`` only to infer a custom layer's output shapes.

    Keras then replaces each ``None`` size with a symbolic dimension. Those of ``jax.export`` have
    other names, and their trace must do the real work.
    """
    return any("dynamic_dimension" in str(x.shape) for x in jax.tree.leaves(inputs))


def _find_layers(value: Any) -> Iterator[keras.Layer]:
    if isinstance(value, keras.Layer):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _find_layers(item)

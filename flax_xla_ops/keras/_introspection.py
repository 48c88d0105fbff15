"""Answers questions about layers for which Keras has no public function."""

import keras

from flax_xla_ops._core import compat


def flatten_layers(root: keras.Layer) -> list[keras.Layer]:
    """Returns ``root`` and every layer nested in it, depth first and once each."""
    visited, stack = {}, [root]
    while stack:
        if id(layer := stack.pop()) not in visited:
            visited[id(layer)] = layer
            stack += reversed(compat.get_sublayers(layer))
    return list(visited.values())


def is_builtin(operation: keras.Operation) -> bool:
    """Returns whether Keras itself defines the class of ``operation``."""
    # See test_keras_classes_are_defined_in_keras_modules.
    return type(operation).__module__.startswith("keras.")

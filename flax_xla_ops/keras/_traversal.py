"""Walking the layers inside a Keras layer."""

from collections.abc import Iterator
from typing import Any

import keras


def children(layer: Any) -> list[Any]:
    """The layers that ``layer`` holds itself. Keras lists them publicly only for models."""
    if isinstance(layer, keras.Model):
        return list(layer.layers)
    return list({id(held): held for held in _layers_in(vars(layer))}.values())


def family(layer: Any) -> list[Any]:
    """``layer`` and every layer below it, once each."""
    found, waiting = {}, [layer]
    while waiting:
        if id(member := waiting.pop()) not in found:
            found[id(member)] = member
            waiting += reversed(children(member))
    return list(found.values())


def is_from_keras(layer: Any) -> bool:
    return type(layer).__module__.startswith("keras.")


def _layers_in(value: Any) -> Iterator[Any]:
    if isinstance(value, keras.Layer):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _layers_in(item)

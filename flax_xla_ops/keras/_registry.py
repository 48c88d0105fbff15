"""Registers our layer classes, for ``.keras`` files and for ``accelerate``."""

from typing import TypeVar

import keras

Class = TypeVar("Class", bound=type)

REPLACEMENTS: dict[type, type] = {}
"""Maps each stock class to our subclass of it."""


def register_serializable(cls: Class) -> Class:
    """Registers ``cls`` with Keras as ``flax_xla_ops><class name>``.

    Users' ``.keras`` files find the class by that name, so it must never change. They record the
    module too, but Keras ignores it for a registered class.
    """
    keras.saving.register_keras_serializable("flax_xla_ops")(cls)
    return cls


def register_replacement(cls: Class) -> Class:
    """Registers ``cls`` as serialisable, and as the replacement for the stock layer of its name.

    The names must be equal, because weight files key each layer by its class name.
    """
    REPLACEMENTS[getattr(keras.layers, cls.__name__)] = cls
    return register_serializable(cls)

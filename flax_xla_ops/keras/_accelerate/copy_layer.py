"""Copies one layer, and checks that the copy matches it."""

import warnings
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

from flax_xla_ops._core import compat
from flax_xla_ops._core.pytrees import as_list
from flax_xla_ops.keras._introspection import flatten_layers
from flax_xla_ops.keras._registry import REPLACEMENTS

_COMPARABLE_TYPES = (bool, int, float, str, np.ndarray, jax.Array)


def copy_from_config(layer: keras.Layer, /, **overrides: Any) -> keras.Layer:
    """Returns an unbuilt layer with the same config, of our replacement class if there is one."""
    cls: Any = REPLACEMENTS.get(type(layer), type(layer))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Keras warns about saving lambdas, but nothing is saved
        config = layer.get_config()
    if cls in (*REPLACEMENTS.values(), keras.layers.Lambda, keras.layers.TimeDistributed):
        # Keras cannot deserialise unregistered objects, so pass the objects themselves.
        objects = {
            key: getattr(layer, key)
            for key, value in config.items()
            if isinstance(value, dict) and "class_name" in value and key not in overrides
        }
        sublayers = {
            key: copy_from_config(value)
            for key, value in objects.items()
            if isinstance(value, keras.Layer)
        }
        copy = cls(**config | objects | sublayers | overrides | {"dtype": layer.dtype_policy})
    else:
        classes = {type(x).__name__: type(x) for x in flatten_layers(layer)}
        with keras.saving.custom_object_scope(classes):
            copy = cls.from_config(config | overrides)
    copy.autocast = layer.autocast
    return copy


def try_copy_state(layer: keras.Layer, copy: keras.Layer) -> bool:
    """Builds ``copy`` and gives it the values of ``layer``. Returns whether the two then match."""
    if layer.built and not copy.built:
        copy.build_from_config(layer.get_build_config())
    old_layers, new_layers = flatten_layers(layer), flatten_layers(copy)
    pairs = pair_variables(layer, copy)
    if pairs is None or len(old_layers) != len(new_layers):
        return False
    copy_values(pairs)
    for new_layer in new_layers:
        if isinstance(new_layer, keras.layers.Normalization):
            compat.refresh_normalization(new_layer)
    return all(map(_has_same_settings, old_layers, new_layers))


def pair_variables(
    layer: keras.Layer, copy: keras.Layer
) -> list[tuple[keras.Variable, keras.Variable]] | None:
    """Returns each variable with its counterpart in ``copy``, or None if they do not correspond."""
    old, new = layer.variables, copy.variables
    by_name = {variable.name: variable for variable in new}
    if len(by_name) == len(new) and sorted(by_name) == sorted(v.name for v in old):
        new = [by_name[variable.name] for variable in old]  # quantizing reorders them
    if [(v.shape, v.dtype) for v in old] != [(v.shape, v.dtype) for v in new]:
        return None
    return list(zip(old, new, strict=True))


def copy_values(pairs: Iterable[tuple[keras.Variable, keras.Variable]]) -> None:
    """Assigns a copy of each source variable's value to its target."""
    for source, target in pairs:
        target.assign(jnp.copy(source.value))  # a training step donates its buffers


def _has_same_settings(layer: keras.Layer, copy: keras.Layer) -> bool:
    """Compares public attributes, since a config can omit an argument or a later assignment."""
    if layer.dtype_policy.name != copy.dtype_policy.name:
        return False
    for key, value in vars(layer).items():
        if key.startswith("_") or key in ("name", "built"):
            continue
        old = as_list(value)
        if old and all(isinstance(item, _COMPARABLE_TYPES) for item in old):
            new = as_list(getattr(copy, key, None))
            if len(old) != len(new) or not all(map(np.array_equal, old, new)):
                return False
    return True

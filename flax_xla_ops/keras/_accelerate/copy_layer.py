"""Copying one layer, and checking that the copy is faithful."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

from flax_xla_ops.keras._layers.base import REPLACEMENTS
from flax_xla_ops.keras._traversal import family

_PLAIN = (bool, int, float, str, np.ndarray, jax.Array)


def unbuilt_copy(layer: Any, /, **given: Any) -> Any:
    """A layer with the same config, of our class if there is one. ``given`` overrules that."""
    cls: Any = REPLACEMENTS.get(type(layer), type(layer))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about saving lambdas, and nothing is saved
        config = layer.get_config()
    if cls in (*REPLACEMENTS.values(), keras.layers.Lambda, keras.layers.TimeDistributed):
        # The objects themselves, since Keras cannot restore those that nobody registered.
        live = {
            key: getattr(layer, key)
            for key, value in config.items()
            if isinstance(value, dict) and "class_name" in value and key not in given
        }
        held = {k: unbuilt_copy(v) for k, v in live.items() if isinstance(v, keras.Layer)}
        copy = cls(**config | live | held | given | {"dtype": layer.dtype_policy})
    else:
        known = {type(member).__name__: type(member) for member in family(layer)}
        with keras.saving.custom_object_scope(known):
            copy = cls.from_config(config | given)
    copy.autocast = layer.autocast
    return copy


def paired_variables(layer: Any, copy: Any) -> list[tuple[Any, Any]] | None:
    """Each variable with its counterpart, or ``None`` if they do not correspond."""
    old, new = layer.variables, copy.variables
    by_name = {variable.name: variable for variable in new}
    if len(by_name) == len(new) and sorted(by_name) == sorted(v.name for v in old):
        new = [by_name[variable.name] for variable in old]  # quantizing reorders them
    if [(v.shape, v.dtype) for v in old] != [(v.shape, v.dtype) for v in new]:
        return None
    return list(zip(old, new, strict=True))


def fill(layer: Any, copy: Any) -> bool:
    """Gives ``copy`` the values of ``layer``. Returns whether it now stands for ``layer``."""
    if layer.built and not copy.built:
        copy.build_from_config(layer.get_build_config())
    old, new, pairs = family(layer), family(copy), paired_variables(layer, copy)
    if pairs is None or len(old) != len(new):
        return False
    copy_values(pairs)
    for member in new:
        if isinstance(member, keras.layers.Normalization):
            member.finalize_state()
    return all(map(_has_same_settings, old, new))


def copy_values(pairs: Any) -> None:
    for source, target in pairs:
        target.assign(jnp.copy(source.value))  # a training step deletes the arrays it is given


def _has_same_settings(layer: Any, copy: Any) -> bool:
    """A config can miss an argument, or an attribute that was set later."""
    if layer.dtype_policy.name != copy.dtype_policy.name:
        return False
    for key, value in vars(layer).items():
        items = value if isinstance(value, list | tuple) else [value]
        if key.startswith("_") or key in ("name", "built"):
            continue
        if items and all(isinstance(item, _PLAIN) for item in items):
            other = getattr(copy, key, None)
            others: Any = other if isinstance(other, list | tuple) else [other]
            if len(items) != len(others) or not all(map(np.array_equal, items, others)):
                return False
    return True

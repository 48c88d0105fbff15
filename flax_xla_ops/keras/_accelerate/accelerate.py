"""``accelerate``, which rebuilds a model on our layers."""

import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

import keras

from flax_xla_ops._core import compat
from flax_xla_ops._core.types import PyTree
from flax_xla_ops.keras._accelerate.copy_layer import (
    copy_from_config,
    copy_values,
    pair_variables,
    try_copy_state,
)
from flax_xla_ops.keras._accelerate.diagnostics import diagnose, has_faster_replacement
from flax_xla_ops.keras._introspection import flatten_layers, is_builtin
from flax_xla_ops.keras._registry import REPLACEMENTS
from flax_xla_ops.keras._sharding.per_shard import PerShard

_WRAPPERS = (keras.layers.TimeDistributed, PerShard)


def accelerate(model: keras.Model) -> keras.Model:
    """Returns a copy of a Sequential or Functional model that runs on our layers.

    Nested models are rebuilt too. Shared layers stay shared, and weights, names, trainable flags,
    dtype policies, seeds, and the compiled optimizer, losses and metrics carry over. Training
    either model leaves the other unchanged, except for a layer that could not be copied.

    Args:
        model: The model to copy. It need not be built or compiled.

    Returns:
        The copy. A subclassed model cannot be rebuilt, and is returned itself.

    Raises:
        TypeError: If ``model`` is not a ``keras.Model``.

    Warns:
        UserWarning: Names each layer that may still be slow, or that could not be copied and so
            is shared with ``model``, and says why.

    Examples:
        >>> import keras
        >>> from flax_xla_ops.keras import accelerate, layers
        >>> stock = keras.Sequential([keras.Input((8, 8, 4)), keras.layers.DepthwiseConv2D(3)])
        >>> isinstance(accelerate(stock).layers[0], layers.DepthwiseConv2D)
        True
    """
    if not isinstance(model, keras.Model):
        raise TypeError(f"model is {model!r}. Pass a keras.Model, as in keras.Sequential([layer]).")
    if not _is_graph_model(model):
        reason = "a subclassed model cannot be rebuilt. Build it from flax_xla_ops.keras.layers"
        if stock := list(filter(has_faster_replacement, flatten_layers(model))):
            reason += f", in place of {', '.join(map(_describe, stock))}"
        _warn([_format_note(model, reason)])
        return model

    tied = _find_tied_layers(model)
    uncopyable = dict.fromkeys(map(id, tied), "its weights are tied to another layer's")
    # A faulty copy shows only once it is built. The next attempt reuses the original instead.
    while True:
        cloner = _Cloner(uncopyable)
        result = cloner.clone(model)
        if not (mismatched := cloner.copy_state()):
            break
        uncopyable |= dict.fromkeys(map(id, mismatched), "its config does not describe all of it")
    cloner.copy_trainable_flags()
    _warn([*cloner.notes.values(), *_copy_compile_state(model, result)])
    return result


class _Cloner:
    """One attempt at cloning a model. Each of its dicts is keyed by a layer's ``id``.

    Attributes:
        uncopyable: Why a layer cannot be copied, so that both models must share it.
        clones: Each layer with its clone. A layer comes after its sublayers.
        notes: The lines of the warning.
    """

    def __init__(self, uncopyable: dict[int, str]) -> None:
        self.uncopyable = uncopyable
        self.clones: dict[int, tuple[keras.Layer, keras.Layer]] = {}
        self.notes: dict[int, str] = {}

    def clone(self, layer: keras.Operation) -> keras.Operation:
        """Returns the layer's counterpart in the new model, which is the same on every call."""
        if not isinstance(layer, keras.Layer):  # a keras.ops call in a Functional model
            return layer
        if id(layer) not in self.clones:
            self.clones[id(layer)] = layer, self._clone_layer(layer)
        return self.clones[id(layer)][1]

    def copy_state(self) -> list[keras.Layer]:
        """Copies the variables' values, and returns the layers whose clones do not match them."""
        return [
            layer
            for layer, clone in self.clones.values()
            if layer is not clone and not _is_container(layer) and not try_copy_state(layer, clone)
        ]

    def copy_trainable_flags(self) -> None:
        """Gives each cloned layer and variable the ``trainable`` flag of its original."""
        # Setting a flag overwrites all those below it, so read them all, then set them top down.
        layer_flags, variable_flags = [], []
        for layer, clone in reversed(self.clones.values()):
            if _is_container(layer) and layer is not clone:
                layer_flags.append((clone, layer.trainable))
            else:
                variables = pair_variables(layer, clone) or []
                layers = zip(flatten_layers(layer), flatten_layers(clone), strict=True)
                layer_flags += [(new, old.trainable) for old, new in layers]
                variable_flags += [(new, old.trainable) for old, new in variables]
        for target, trainable in layer_flags + variable_flags:
            if target.trainable != trainable:
                target.trainable = trainable

    def _clone_layer(self, layer: keras.Layer) -> keras.Layer:
        if _is_graph_model(layer):
            is_sequential = isinstance(layer, keras.Sequential)
            model = (self._clone_sequential if is_sequential else self._clone_functional)(layer)
            model.dtype_policy = layer.dtype_policy
            return model
        if type(layer) in _WRAPPERS:
            return copy_from_config(layer, layer=self.clone(layer.layer))
        if id(layer) not in self.uncopyable:
            try:
                return copy_from_config(layer)
            except Exception as error:  # the layer's own code may raise anything
                reason = f"copying it from its config raised {type(error).__name__}"
                self.uncopyable[id(layer)] = reason
        if layer.variables or type(layer) in REPLACEMENTS:
            reason = f"{self.uncopyable[id(layer)]}, so both models share the layer and its weights"
            self.notes[id(layer)] = _format_note(layer, reason)
        return layer

    def _clone_sequential(self, model: keras.Sequential) -> keras.Sequential:
        layers = list(map(self.clone, model.layers))
        inputs = list(map(_clone_input, getattr(model, "inputs", None) or []))
        result = keras.Sequential(inputs + layers, name=model.name)
        for layer in layers:
            self._note_if_slow(layer, (layer.input,) if inputs else None, {})
        return result

    def _clone_functional(self, model: keras.Model) -> keras.Model:
        def call(operation: keras.Operation, *args: Any, **kwargs: Any) -> PyTree:
            outputs = operation(*args, **kwargs)
            self._note_if_slow(operation, args, kwargs)
            return outputs

        optional = set(map(id, compat.find_optional_inputs(model)))
        inputs = keras.tree.map_structure(lambda x: _clone_input(x, id(x) in optional), model.input)
        # Given a compiled model, clone_model compiles the clone, and fails on an unregistered loss.
        uncompiled = keras.Model(model.input, model.output, name=model.name)
        return keras.models.clone_model(uncompiled, inputs, self.clone, call)

    def _note_if_slow(
        self, operation: keras.Operation, args: tuple[Any, ...] | None, kwargs: dict[str, Any]
    ) -> None:
        inner = operation
        while type(inner) in _WRAPPERS:
            inner = inner.layer
        if id(inner) in self.notes or _is_graph_model(inner):
            return
        if reason := diagnose(inner, operation, args, kwargs):
            self.notes[id(inner)] = _format_note(inner, reason)


def _is_graph_model(layer: keras.Operation) -> bool:
    """Returns whether ``layer`` is a Sequential or Functional model, and not a user's subclass."""
    return isinstance(layer, keras.Model) and type(layer) is not keras.Model and is_builtin(layer)


def _is_container(layer: keras.Layer) -> bool:
    return _is_graph_model(layer) or type(layer) in _WRAPPERS


def _iter_leaf_layers(layer: keras.Layer) -> Iterator[keras.Layer]:
    if _is_container(layer):
        for sublayer in compat.get_sublayers(layer):
            yield from _iter_leaf_layers(sublayer)
    else:
        yield layer


def _find_tied_layers(model: keras.Model) -> list[keras.Layer]:
    """Returns the layers that share a variable with another, which copying would untie."""
    layers = {id(layer): layer for layer in _iter_leaf_layers(model)}.values()
    owner_counts = Counter(id(variable) for layer in layers for variable in layer.variables)
    return [layer for layer in layers if any(owner_counts[id(v)] > 1 for v in layer.variables)]


def _clone_input(x: keras.KerasTensor, optional: bool = False) -> keras.KerasTensor:
    return keras.Input(
        batch_shape=x.shape, dtype=x.dtype, sparse=x.sparse, name=x.name, optional=optional
    )


def _copy_compile_state(model: keras.Model, clone: keras.Model) -> list[str]:
    """Compiles ``clone`` like ``model``, with its optimizer's state. Returns notes on failures."""
    if not model.compiled:
        return []
    try:
        clone.compile_from_config(model.get_compile_config())
    except (TypeError, ValueError, NotImplementedError):
        reason = "Keras cannot copy its compile() arguments. Compile the new model"
        return [_format_note(model, reason)]
    if model.optimizer is not None and model.optimizer.built:
        old, new = model.optimizer.variables, clone.optimizer.variables
        if [v.shape for v in old] != [v.shape for v in new]:
            reason = "its optimizer was built for other weights, so it starts afresh"
            return [_format_note(model, reason)]
        copy_values(zip(old, new, strict=True))
    return []


def _describe(operation: keras.Operation) -> str:
    return f"{operation.name} ({type(operation).__name__})"


def _format_note(operation: keras.Operation, reason: str) -> str:
    return f"{_describe(operation)}: {reason}."


def _warn(notes: list[str]) -> None:
    if notes:
        warnings.warn("\n  ".join(["accelerate left these as they were:", *notes]), stacklevel=3)

"""``accelerate``: a model rebuilt on our layers."""

import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

import keras

from flax_xla_ops.keras._accelerate.copy_layer import (
    copy_values,
    fill,
    paired_variables,
    unbuilt_copy,
)
from flax_xla_ops.keras._accelerate.diagnostics import is_stock, reason_to_name
from flax_xla_ops.keras._layers.base import REPLACEMENTS
from flax_xla_ops.keras._sharding.per_shard import PerShard
from flax_xla_ops.keras._traversal import children, family, is_from_keras

_WRAPPERS = (keras.layers.TimeDistributed, PerShard)


def accelerate(model: Any) -> Any:
    """A copy of a Sequential or Functional model on our layers, with the same weights.

    Nested models are rebuilt too. Shared layers stay shared, and names, trainable flags, dtype
    policies, seeds, and the compiled optimizer, losses and metrics carry over. Training either
    model leaves the other as it is.

    Warns:
        UserWarning: Names each layer that may still be slow, or that could not be copied and so
            is shared with ``model``, and why. A subclassed model is returned as it is.

    Examples:
        >>> import keras
        >>> from flax_xla_ops.keras import accelerate, layers
        >>> stock = keras.Sequential([keras.Input((8, 8, 4)), keras.layers.DepthwiseConv2D(3)])
        >>> isinstance(accelerate(stock).layers[0], layers.DepthwiseConv2D)
        True
    """
    if not isinstance(model, keras.Model):
        raise TypeError(f"model is {model!r}. Pass a keras.Model, as in keras.Sequential([layer]).")
    if not _is_graph(model):
        held = [f"{x.name} ({type(x).__name__})" for x in family(model) if is_stock(x)]
        reason = "a subclassed model cannot be rebuilt. Build it from flax_xla_ops.keras.layers"
        _warn([_line(model, f"{reason}, in place of {', '.join(held)}" if held else reason)])
        return model

    kept = dict.fromkeys(map(id, _tied(model)), "its weights are tied to another layer's")
    rebuild = _Rebuild(kept)
    result = rebuild.twin(model)
    while unfaithful := rebuild.fill():
        kept |= dict.fromkeys(map(id, unfaithful), "its config does not describe all of it")
        rebuild = _Rebuild(kept)
        result = rebuild.twin(model)
    rebuild.copy_trainable_flags()
    _warn([*rebuild.notes.values(), *_compile_like(model, result)])
    return result


class _Rebuild:
    """One pass over a model. ``kept`` says, by id, why a layer must stay the very same object."""

    def __init__(self, kept: dict[int, str]) -> None:
        self.kept = kept
        self.pairs: dict[int, tuple[Any, Any]] = {}
        """Each layer with its twin, after the layers that it holds."""
        self.notes: dict[int, str] = {}

    def twin(self, layer: Any) -> Any:
        if not isinstance(layer, keras.Layer):  # keras.ops in a Functional model
            return layer
        if id(layer) not in self.pairs:
            self.pairs[id(layer)] = layer, self._made(layer)
        return self.pairs[id(layer)][1]

    def fill(self) -> list[Any]:
        """Copies the values. Returns the layers whose copy turned out to differ."""
        copied = [(a, b) for a, b in self.pairs.values() if a is not b and not _is_container(a)]
        return [layer for layer, copy in copied if not fill(layer, copy)]

    def copy_trainable_flags(self) -> None:
        """Setting a flag overwrites all below it, so they are read first, and set from the top."""
        layers, variables = [], []
        for layer, twin in reversed(self.pairs.values()):
            if _is_container(layer) and layer is not twin:
                layers.append((twin, layer.trainable))
            else:
                pairs = paired_variables(layer, twin) or []
                members = zip(family(layer), family(twin), strict=True)
                layers += [(new, old.trainable) for old, new in members]
                variables += [(new, old.trainable) for old, new in pairs]
        for target, trainable in layers + variables:
            if target.trainable != trainable:
                target.trainable = trainable

    def _made(self, layer: Any) -> Any:
        if _is_graph(layer):
            made = self._sequential if isinstance(layer, keras.Sequential) else self._functional
            model = made(layer)
            model.dtype_policy = layer.dtype_policy
            return model
        if type(layer) in _WRAPPERS:
            return unbuilt_copy(layer, layer=self.twin(layer.layer))
        if id(layer) not in self.kept:
            try:
                return unbuilt_copy(layer)
            except Exception as error:  # whatever the layer's own code raises
                self.kept[id(layer)] = f"copying it from its config raised {type(error).__name__}"
        if layer.variables or type(layer) in REPLACEMENTS:
            why = f"{self.kept[id(layer)]}, so both models hold this very layer and its weights"
            self.notes[id(layer)] = _line(layer, why)
        return layer

    def _sequential(self, model: Any) -> Any:
        layers = list(map(self.twin, model.layers))
        inputs = list(map(_input_like, getattr(model, "inputs", None) or []))
        result = keras.Sequential(inputs + layers, name=model.name)
        for layer in layers:
            self._check(layer, (layer.input,) if inputs else None, {})
        return result

    def _functional(self, model: Any) -> Any:
        def call(operation: Any, *args: Any, **kwargs: Any) -> Any:
            outputs = operation(*args, **kwargs)
            self._check(operation, args, kwargs)
            return outputs

        optional = {id(x.output): x.optional for x in model.layers if hasattr(x, "batch_shape")}
        inputs = keras.tree.map_structure(
            lambda x: _input_like(x, optional.get(id(x), False)), model.input
        )
        # clone_model would compile the copy, and fail on a loss that nobody registered.
        uncompiled = keras.Model(model.input, model.output, name=model.name)
        return keras.models.clone_model(uncompiled, inputs, self.twin, call)

    def _check(self, operation: Any, args: Any, kwargs: Any) -> None:
        subject = operation
        while type(subject) in _WRAPPERS:
            subject = subject.layer
        if id(subject) in self.notes or _is_graph(subject):
            return
        if reason := reason_to_name(subject, operation, args, kwargs):
            self.notes[id(subject)] = _line(subject, reason)


def _is_graph(layer: Any) -> bool:
    """Whether it is Keras's own Sequential or Functional, which no code but Keras's runs."""
    return (
        isinstance(layer, keras.Model) and type(layer) is not keras.Model and is_from_keras(layer)
    )


def _is_container(layer: Any) -> bool:
    return _is_graph(layer) or type(layer) in _WRAPPERS


def _leaves(layer: Any) -> Iterator[Any]:
    if _is_container(layer):
        for child in children(layer):
            yield from _leaves(child)
    else:
        yield layer


def _tied(model: Any) -> list[Any]:
    """The layers that share a variable with another. Copies would each get their own."""
    layers = {id(layer): layer for layer in _leaves(model)}.values()
    owners = Counter(id(variable) for layer in layers for variable in layer.variables)
    return [layer for layer in layers if any(owners[id(v)] > 1 for v in layer.variables)]


def _input_like(x: Any, optional: bool = False) -> Any:
    options = {"dtype": x.dtype, "sparse": x.sparse, "name": x.name, "optional": optional}
    return keras.Input(batch_shape=x.shape, **options)


def _compile_like(model: Any, result: Any) -> list[str]:
    if not model.compiled:
        return []
    try:
        result.compile_from_config(model.get_compile_config())
    except (TypeError, ValueError, NotImplementedError):
        return [_line(model, "Keras cannot copy its compile() arguments. Compile the new model")]
    if model.optimizer is not None and model.optimizer.built:
        old, new = model.optimizer.variables, result.optimizer.variables
        if [v.shape for v in old] != [v.shape for v in new]:
            return [_line(model, "its optimizer was built for other weights, so it starts afresh")]
        copy_values(zip(old, new, strict=True))
    return []


def _line(layer: Any, reason: str) -> str:
    return f"{layer.name} ({type(layer).__name__}): {reason}."


def _warn(lines: list[str]) -> None:
    if lines:
        warnings.warn("\n  ".join(["accelerate left these as they were:", *lines]), stacklevel=3)

"""Explains why a layer that ``accelerate`` did not replace may still be slow."""

from typing import Any

import jax
import keras
from jax import lax

from flax_xla_ops._core.jaxprs import collect_primitives
from flax_xla_ops._core.types import PyTree
from flax_xla_ops.keras._introspection import flatten_layers, is_builtin
from flax_xla_ops.keras._registry import REPLACEMENTS

_SLOW_PRIMITIVES = {
    lax.conv_general_dilated_p: "convolution",
    lax.reduce_window_max_p: "pooling",
    lax.reduce_window_min_p: "pooling",
    lax.reduce_window_sum_p: "pooling",
}
# Keras's own layers convolve or pool only if their name holds one of these. Tracing all is slow.
_WINDOWED_CLASS_WORDS = ("Conv", "Pool", "Blur", "Sharpness", "Elastic", "Spectrogram")


def diagnose(
    operation: keras.Operation,
    outermost: keras.Operation,
    args: tuple[Any, ...] | None,
    kwargs: dict[str, Any],
) -> str | None:
    """Returns why ``operation`` may still be slow, or None if there is nothing to report.

    Args:
        operation: A layer, or a ``keras.ops`` call in a Functional model.
        outermost: What the model calls: ``operation``, or a wrapper around it.
        args: That call's symbolic arguments, or None if the model is not built.
        kwargs: That call's keyword arguments.
    """
    if isinstance(operation, keras.layers.Lambda):
        return "a Lambda's function cannot be rebuilt. Call flax_xla_ops.ops in it"
    if has_faster_replacement(operation):
        stock = next(cls for cls in REPLACEMENTS if isinstance(operation, cls)).__name__
        return f"it subclasses stock {stock}. Subclass flax_xla_ops.keras.layers.{stock}"

    nested = flatten_layers(operation) if isinstance(operation, keras.Layer) else [operation]
    if names := ", ".join(sorted({type(x).__name__ for x in nested if has_faster_replacement(x)})):
        if is_builtin(operation):
            return f"Keras builds it on stock {names}, and we have no replacement for it"
        kind = "a subclassed model" if isinstance(operation, keras.Model) else "a custom layer"
        return f"it is {kind} that holds stock {names}. Build it from flax_xla_ops.keras.layers"

    if not any(map(_may_convolve_or_pool, nested)):
        return None
    if args is None:
        return "the model is not built, so its code was not checked. Build the model first"
    try:
        slow_ops = _find_slow_ops(outermost, args, kwargs)
    except Exception as error:  # the layer's own code may raise anything
        return f"tracing it raised {type(error).__name__}, so its code was not checked"
    if not slow_ops:
        return None
    return f"it runs stock {' and '.join(slow_ops)}. Use our layers or flax_xla_ops.ops for that"


def has_faster_replacement(layer: keras.Operation) -> bool:
    """Returns whether ``layer`` is, or subclasses, a stock layer that one of ours speeds up."""
    if isinstance(layer, keras.layers.Dropout):  # ours differs only on shards
        return False
    is_activation = isinstance(layer, keras.layers.Activation)
    if is_activation and layer.activation is not keras.activations.gelu:
        return False
    stock, ours = tuple(REPLACEMENTS), tuple(REPLACEMENTS.values())
    return isinstance(layer, stock) and not isinstance(layer, ours)


def _may_convolve_or_pool(operation: keras.Operation) -> bool:
    """Returns whether the operation's own code might call a stock convolution or pool."""
    if is_builtin(operation):
        return any(word in type(operation).__name__ for word in _WINDOWED_CLASS_WORDS)
    return not type(operation).__module__.startswith("flax_xla_ops.")


def _find_slow_ops(
    operation: keras.Operation, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[str]:
    """Traces the call, and returns the kinds of slow primitive in its jaxpr."""
    leaves = keras.tree.flatten((args, kwargs))
    symbolic = {i: x for i, x in enumerate(leaves) if isinstance(x, keras.KerasTensor)}

    def call(arrays: dict[int, jax.Array]) -> PyTree:
        traced_leaves = [arrays.get(i, leaf) for i, leaf in enumerate(leaves)]
        traced_args, traced_kwargs = keras.tree.pack_sequence_as((args, kwargs), traced_leaves)
        with keras.StatelessScope():
            return operation(*traced_args, **traced_kwargs)

    avals = {
        i: jax.ShapeDtypeStruct([64 if n is None else n for n in x.shape], x.dtype)
        for i, x in symbolic.items()
    }
    used = collect_primitives(jax.make_jaxpr(call)(avals).jaxpr)
    return sorted({kind for primitive, kind in _SLOW_PRIMITIVES.items() if primitive in used})

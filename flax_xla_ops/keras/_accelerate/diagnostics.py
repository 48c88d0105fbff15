"""Why a layer that ``accelerate`` did not replace may still be slow."""

from typing import Any

import jax
import keras

from flax_xla_ops._core.jaxprs import collect_primitives
from flax_xla_ops.keras._layers.base import REPLACEMENTS
from flax_xla_ops.keras._traversal import family, is_from_keras

_STOCK = {
    "conv_general_dilated": "convolution",
    "reduce_window_max": "pooling",
    "reduce_window_min": "pooling",
    "reduce_window_sum": "pooling",
}
# Keras's own layers that convolve or pool in their own code. Tracing all of them would be slow.
_WINDOWED = ("Conv", "Pool", "Blur", "Sharpness", "Elastic", "Spectrogram")


def reason_to_name(operation: Any, caller: Any, args: Any, kwargs: Any) -> str | None:
    """``caller`` is it or its wrapper. ``args`` are a call's symbolic arguments, if known."""
    if isinstance(operation, keras.layers.Lambda):
        return "a Lambda's function cannot be rebuilt. Call flax_xla_ops.ops in it"
    members = family(operation) if isinstance(operation, keras.Layer) else [operation]
    if is_stock(operation):
        stock = next(cls for cls in REPLACEMENTS if isinstance(operation, cls)).__name__
        return f"it subclasses stock {stock}. Subclass flax_xla_ops.keras.layers.{stock}"
    if held := sorted({type(member).__name__ for member in members if is_stock(member)}):
        if is_from_keras(operation):
            return f"Keras builds it on stock {', '.join(held)}, and we have no twin of it"
        kind = "a subclassed model" if isinstance(operation, keras.Model) else "a custom layer"
        return (
            f"it is {kind} that holds stock {', '.join(held)}. "
            "Build it from flax_xla_ops.keras.layers"
        )
    if not any(map(_may_hide_windows, members)):
        return None
    if args is None:
        return "the model is not built, so its code was not checked. Build the model first"
    try:
        found = _stock_primitives(caller, args, kwargs)
    except Exception as error:  # whatever the layer's own code raises
        return f"tracing it raised {type(error).__name__}, so its code was not checked"
    if found:
        return f"it runs stock {' and '.join(found)}. Use our layers or flax_xla_ops.ops for that"
    return None


def is_stock(layer: Any) -> bool:
    """Whether we have a better class for ``layer`` to be or to subclass."""
    if (
        isinstance(layer, keras.layers.Activation)
        and layer.activation is not keras.activations.gelu
    ):
        return False
    if isinstance(layer, keras.layers.Dropout):  # ours differs only on shards
        return False
    return isinstance(layer, tuple(REPLACEMENTS)) and not isinstance(
        layer, tuple(REPLACEMENTS.values())
    )


def _may_hide_windows(operation: Any) -> bool:
    if is_from_keras(operation):
        return any(word in type(operation).__name__ for word in _WINDOWED)
    return not type(operation).__module__.startswith("flax_xla_ops.")


def _stock_primitives(operation: Any, args: Any, kwargs: Any) -> list[str]:
    leaves = keras.tree.flatten((args, kwargs))
    symbolic = {i: x for i, x in enumerate(leaves) if isinstance(x, keras.KerasTensor)}

    def run(arrays: dict[int, jax.Array]) -> Any:
        filled = [arrays.get(i, leaf) for i, leaf in enumerate(leaves)]
        positional, named = keras.tree.pack_sequence_as((args, kwargs), filled)
        with keras.StatelessScope():
            return operation(*positional, **named)

    shapes = {
        i: jax.ShapeDtypeStruct([64 if n is None else n for n in x.shape], x.dtype)
        for i, x in symbolic.items()
    }
    names = {primitive.name for primitive in collect_primitives(jax.make_jaxpr(run)(shapes).jaxpr)}
    return sorted({kind for name, kind in _STOCK.items() if name in names})

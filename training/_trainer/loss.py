"""Running a model on a batch, and computing its loss and accuracy."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from flax_xla_ops._core.types import Shape
from flax_xla_ops.training.data import NO_LABEL, Dataset

_TARGET_RANKS = {"classify": 1, "text": 2, "segment": 3}


def sum_metrics(model: Any, inputs: jax.Array, targets: jax.Array) -> dict[str, jax.Array]:
    """Returns the ``loss`` and ``accuracy`` summed over the labelled targets, and their ``count``.

    A model with a ``total_loss`` method computes its own loss, and has no accuracy.
    """
    inputs, is_labelled = preprocess(inputs), targets != NO_LABEL
    if hasattr(model, "total_loss"):
        return {"loss": model.total_loss(inputs, targets), "count": is_labelled.sum()}
    logits = model(inputs)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype("float32"), targets)
    is_correct = logits.argmax(-1) == targets
    return {
        "loss": losses.sum(where=is_labelled),
        "accuracy": is_correct.sum(),
        "count": is_labelled.sum(),
    }


def preprocess(inputs: jax.Array) -> jax.Array:
    """Scales uint8 images to [-1, 1], and returns tokens unchanged."""
    return inputs.astype("float32") / 127.5 - 1 if inputs.dtype == jnp.uint8 else inputs


def check_logits_shape(model: nnx.Module, dataset: Dataset, batch_size: int) -> None:
    """Raises unless the logits match the targets. The loss would accept too few classes."""
    dtype = "int32" if dataset.task == "text" else "uint8"
    inputs = jax.ShapeDtypeStruct((batch_size, *dataset.shape), dtype)
    model = clone_in_mode(model, training=False)
    logits = jax.eval_shape(lambda model, x: model(preprocess(x)), model, inputs)
    target_shape = inputs.shape[: _TARGET_RANKS[dataset.task]]
    num_classes = dataset.tokenizer.size if dataset.tokenizer else len(dataset.classes)
    shape: Shape = getattr(logits, "shape", ())
    if shape[:-1] != target_shape or shape[-1] < num_classes:
        raise ValueError(
            f"For inputs of shape {inputs.shape} the model returns "
            f"{jax.tree.map(jnp.shape, logits)}. This data needs {(*target_shape, num_classes)}."
        )


def clone_in_mode(model: nnx.Module, *, training: bool) -> nnx.Module:
    """Returns a copy of ``model`` in training or evaluation mode, which shares its arrays."""
    clone = nnx.clone(model)
    (clone.train if training else clone.eval)()
    return clone

"""A model's loss and accuracy, on a batch and on a whole split."""

from collections import Counter
from contextlib import closing
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from flax_xla_ops.training._trainer.placement import Feeder, batch_ways
from flax_xla_ops.training.data import NO_LABEL, Dataset, Split


def model_inputs(inputs: Any) -> jax.Array:
    """Images scaled to [-1, 1], or tokens as they are."""
    return inputs.astype("float32") / 127.5 - 1 if inputs.dtype == jnp.uint8 else inputs


def totals(model: Any, inputs: jax.Array, targets: jax.Array) -> dict[str, jax.Array]:
    """The ``loss`` and the ``accuracy``, summed over the ``count`` of real targets."""
    inputs, real = model_inputs(inputs), targets != NO_LABEL
    if hasattr(model, "total_loss"):
        return {"loss": model.total_loss(inputs, targets), "count": real.sum()}
    logits = model(inputs)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype("float32"), targets)
    right = logits.argmax(-1) == targets
    return {"loss": losses.sum(where=real), "accuracy": right.sum(), "count": real.sum()}


def check_fits(model: nnx.Module, dataset: Dataset, batch_size: int) -> None:
    """Refuses logits that do not suit the targets. Too few classes would give no error."""
    dtype = "int32" if dataset.task == "text" else "uint8"
    inputs = jax.ShapeDtypeStruct((batch_size, *dataset.shape), dtype)
    logits = jax.eval_shape(lambda m, x: m(model_inputs(x)), in_mode(model, training=False), inputs)
    positions = inputs.shape[: {"classify": 1, "text": 2, "segment": 3}[dataset.task]]
    classes = dataset.tokenizer.size if dataset.tokenizer else len(dataset.classes)
    shape: Any = getattr(logits, "shape", ())
    if shape[:-1] != positions or shape[-1] < classes:
        raise ValueError(
            f"For inputs of shape {inputs.shape} the model returns "
            f"{jax.tree.map(jnp.shape, logits)}. This data needs {(*positions, classes)}."
        )


def in_mode(model: nnx.Module, *, training: bool) -> Any:
    """A copy, on the same arrays."""
    copy = nnx.clone(model)
    (copy.train if training else copy.eval)()
    return copy


def evaluate(model: nnx.Module, split: Split, batch_size: int = 64) -> dict[str, float]:
    """The mean ``loss`` and ``accuracy`` over ``split``, on the mesh in force or else one device.

    Every example counts once, whatever the batch and the mesh. The model is left as it is.
    """
    if jax.sharding.get_mesh().empty:
        with jax.set_mesh(jax.sharding.Mesh(jax.local_devices()[:1], ("data",))):
            return evaluate(model, split, batch_size)
    feed = Feeder(batch_size + -batch_size % batch_ways())
    graph, state = nnx.split(in_mode(model, training=False))
    sums = Counter[str]()
    with closing(split.each_once(feed.size, feed.rows)) as batches:
        for batch in batches:
            sums.update({k: x.item() for k, x in _totals(graph, state, *feed(batch)).items()})
    count = sums.pop("count")
    return {name: total / count for name, total in sums.items()}


@jax.jit
def _totals(graph: Any, state: Any, inputs: jax.Array, targets: jax.Array) -> Any:
    return totals(nnx.merge(graph, state, copy=True), inputs, targets)

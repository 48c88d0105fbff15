"""A model's loss and accuracy over a split."""

from collections import Counter
from contextlib import closing

import jax
from flax import nnx

from flax_xla_ops.training._trainer.loss import clone_in_mode, sum_metrics
from flax_xla_ops.training._trainer.sharding import BatchSharder, count_batch_shards
from flax_xla_ops.training.data import Split

__all__ = ["evaluate"]


def evaluate(model: nnx.Module, split: Split, batch_size: int = 64) -> dict[str, float]:
    """Computes a model's mean loss and accuracy over a split.

    It runs on the current mesh, or on one device if there is none. Every example counts once,
    whatever the batch size and the mesh.

    Args:
        model: Maps images scaled to [-1, 1], or tokens, to logits. It runs in evaluation mode,
            and is not modified.
        split: The examples, such as ``dataset.test``.
        batch_size: Examples in a batch. It is rounded up until the mesh splits it evenly.

    Returns:
        The ``"loss"`` and, unless the model has a ``total_loss`` method, the ``"accuracy"``.

    Examples:
        >>> from flax_xla_ops.training import evaluate
        >>> from flax_xla_ops.training.data import fashion_mnist_sample
        >>> uniform = nnx.Sequential(lambda images: jnp.zeros((len(images), 10)))
        >>> scores = evaluate(uniform, fashion_mnist_sample().test)
        >>> print(f"{scores['loss']:.3f} {scores['accuracy']:.0%}")
        2.303 10%
    """
    if (mesh := jax.sharding.get_mesh()).empty:
        with jax.set_mesh(jax.sharding.Mesh(jax.local_devices()[:1], ("data",))):
            return evaluate(model, split, batch_size)
    batch_size += -batch_size % count_batch_shards(mesh)
    shard_batch = BatchSharder(batch_size)
    graphdef, state = nnx.split(clone_in_mode(model, training=False))
    totals = Counter[str]()
    with closing(split.each_once(batch_size, shard_batch.local_rows)) as batches:
        for batch in batches:
            sums = _eval_step(graphdef, state, *shard_batch(batch))
            totals.update({name: x.item() for name, x in sums.items()})
    count = totals.pop("count")
    return {name: total / count for name, total in totals.items()}


@jax.jit
def _eval_step(
    graphdef: nnx.GraphDef, state: nnx.State, inputs: jax.Array, targets: jax.Array
) -> dict[str, jax.Array]:
    return sum_metrics(nnx.merge(graphdef, state, copy=True), inputs, targets)

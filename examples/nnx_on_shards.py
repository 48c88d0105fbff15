"""Trains an NNX network on a TensorFlow Datasets set, each device on its own examples.

JAX_NUM_CPU_DEVICES=4 python examples/nnx_on_shards.py --dataset fashion_mnist
"""

import argparse
from itertools import islice

import jax
import optax

from flax_xla_ops import nnx, spmd  # was: from flax import nnx
from flax_xla_ops.training.data import load_dataset

ROWS = jax.P("data")


class Network(nnx.Module):
    def __init__(self, channels: int, classes: int, rngs: nnx.Rngs) -> None:
        # Between the conversions, statistics are the global batch's and masks differ by device.
        self.body = nnx.Sequential(
            nnx.FullToShard(ROWS),
            nnx.Conv(channels, 32, (3, 3), 2, rngs=rngs),
            nnx.BatchNorm(32, momentum=0.9, rngs=rngs),
            nnx.gelu,
            nnx.Conv(32, 32, (5, 5), 2, feature_group_count=32, rngs=rngs),
            nnx.Conv(32, 64, (1, 1), rngs=rngs),
            nnx.gelu,
            nnx.Dropout(0.1, rngs=rngs),
            nnx.ShardToFull(ROWS),
        )
        self.head = nnx.Linear(64, classes, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        return self.head(self.body(images / 127.5 - 1).mean(axis=(1, 2)))


@nnx.jit
def step(model: Network, optimizer: nnx.Optimizer, images: jax.Array, labels: jax.Array) -> float:
    def loss_of(model: Network) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()

    loss, grads = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, grads)
    return loss


def main(dataset: str, steps: int) -> list[float]:
    data, losses = load_dataset(dataset, task="classify"), []
    with jax.set_mesh(spmd.make_mesh(data=-1)):
        model = nnx.jit(lambda: Network(data.shape[-1], len(data.classes), nnx.Rngs(0)))()
        optimizer = nnx.jit(lambda m: nnx.Optimizer(m, optax.adam(1e-2), wrt=nnx.Param))(model)
        for batch in islice(data.train.batches(64, seed=0), steps):
            losses.append(float(step(model, optimizer, *jax.device_put(batch, ROWS))))
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", default="fashion_mnist")
    parser.add_argument("--steps", type=int, default=300)
    losses = main(**vars(parser.parse_args()))
    print(f"The loss fell from {losses[0]:.2f} to {losses[-1]:.2f}.")

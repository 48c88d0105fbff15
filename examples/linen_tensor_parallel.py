"""Trains a Linen network whose MLP is split over the devices.

JAX_NUM_CPU_DEVICES=4 python examples/linen_tensor_parallel.py
"""

from itertools import islice

import jax
import optax
from flax.training.train_state import TrainState

from flax_xla_ops import linen as nn  # was: from flax import linen as nn
from flax_xla_ops import spmd
from flax_xla_ops.training.data import fashion_mnist_sample


class Network(nn.Module):
    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = nn.relu(nn.Conv(16, (3, 3))(images / 127.5 - 1))
        x = nn.max_pool(x, (4, 4), (4, 4)).reshape(len(x), -1)
        x = nn.gelu(nn.ColumnParallelLinear(128, axis_name="model")(x))
        return nn.RowParallelLinear(10, axis_name="model")(x)


@jax.jit
def start(images: jax.Array) -> TrainState:
    params = Network().init(jax.random.key(0), images)
    return TrainState.create(apply_fn=Network().apply, params=params, tx=optax.adam(3e-3))


@jax.jit
def step(state: TrainState, images: jax.Array, labels: jax.Array) -> tuple[TrainState, jax.Array]:
    def loss_of(params: dict) -> jax.Array:
        logits = state.apply_fn(params, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    loss, grads = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=grads), loss


def main(steps: int = 300) -> list[float]:
    batches, losses = fashion_mnist_sample().train.batches(64, seed=0), []
    with jax.set_mesh(spmd.make_mesh(model=-1)):
        state = start(next(batches)[0])
        for batch in islice(batches, steps):
            state, loss = step(state, *batch)
            losses.append(float(loss))
    return losses


if __name__ == "__main__":
    losses = main()
    print(f"The loss fell from {losses[0]:.2f} to {losses[-1]:.2f}.")
